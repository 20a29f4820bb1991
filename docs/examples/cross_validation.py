"""Tune a classifier of scikit-learn's digits with Optuna, by k-fold cross-validation with pruning.

A plan holds no state, so `PLAN` serves every fold of every trial, and each run starts clean.
Each fold has its own checkpoints, so the same command resumes a study that was interrupted.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import fnloop as fl

SCORES: fl.Plan[object, fl.Supervised] = fl.plan(
    fl.mean("loss"),
    fl.mean("accuracy", lambda out: out.prediction.argmax(1) == out.target),
)
NONE: tuple[float, ...] = ()
LOSSES = fl.fold("losses", fl.published("val/loss"), NONE, lambda seen, m: (*seen, m.value))
STOPPING = fl.early_stop("val/loss", mode="min", patience=3)
PLAN = fl.plan(SCORES, LOSSES, fl.require_finite(), STOPPING)


def split(folds: int) -> list[tuple[TensorDataset, TensorDataset]]:
    """The training and validation sets of each fold."""
    pixels, classes = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(classes)
    fold_of = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)) % folds
    masks = [fold_of == fold for fold in range(folds)]
    return [(TensorDataset(x[~m], y[~m]), TensorDataset(x[m], y[m])) for m in masks]


def pruning(trial: optuna.Trial, first_step: int) -> fl.Plan[object, object]:
    """Ask Optuna after each validation. Its exception reaches it as it is, through `run`."""

    def ask(moment: fl.Published) -> None:
        report(trial, first_step, moment.state(LOSSES))
        if trial.should_prune():
            raise optuna.TrialPruned

    return fl.on(fl.published("val/loss"), ask)


def report(trial: optuna.Trial, first_step: int, losses: tuple[float, ...]) -> None:
    """Report the losses that the trial lacks. After a restart, that is the saved ones too."""
    known = trial.study.trials[trial.number].intermediate_values
    for step, loss in enumerate(losses, first_step + 1):
        if step not in known:
            trial.report(loss, step)


def objective(
    splits: list[tuple[TensorDataset, TensorDataset]], epochs: int, out: Path, trial: optuna.Trial
) -> float:
    rate = trial.suggest_float("rate", 1e-4, 1e-1, log=True)
    width = trial.suggest_int("width", 16, 256, log=True)
    results = []
    for fold, (train_set, val_set) in enumerate(splits):
        torch.manual_seed(fold)
        model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        forward = fl.supervised(model, nn.functional.cross_entropy)
        result = fl.Loop(fl.train_step(forward, model, optimizer)).run(
            fl.loader(train_set, batch_size=64, shuffle=True),
            PLAN,
            # Only these three name a model, a fold or a trial.
            fl.evaluate("val", forward, [val_set[:]], SCORES),
            pruning(trial, first_step=fold * epochs),
            fl.checkpoint(out / f"trial-{trial.number}-fold-{fold}", resume=True, keep=1),
            epochs=epochs,
        )
        report(trial, fold * epochs, result.state(LOSSES))
        results.append(result)
    trial.set_user_attr("accuracy", fmean(each.metrics["val/accuracy"] for each in results))
    return fmean(each.metrics["val/loss"] for each in results)


def main() -> optuna.Study:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=15, help="the most for one fold")
    parser.add_argument("--out", type=Path, default=Path("runs/study"), help="for the checkpoints")
    args = parser.parse_args()
    if args.folds < 2:
        parser.error("--folds must be at least 2")

    study = optuna.create_study(
        direction="minimize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
    )
    run_trial = partial(objective, split(args.folds), args.epochs, args.out)
    study.optimize(run_trial, n_trials=args.trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    accuracy = study.best_trial.user_attrs["accuracy"]
    print(f"Pruned {len(pruned)} of {args.trials} trials. The best has {study.best_params}:")
    print(f"loss {study.best_value:.3f}, accuracy {accuracy:.1%}")
    return study


if __name__ == "__main__":
    main()

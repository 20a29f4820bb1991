"""Fine-tune distilgpt2 with LoRA on a shuffled stream, within limits on tokens and on time.

When the time is up, the run saves itself and exits, and the same command resumes it. At the end
the best adapter is exported, for `peft.PeftModel.from_pretrained`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fnloop as fl
from fnloop import Events, every, probes, sinks

MODEL = "distilbert/distilgpt2"
IGNORED = -100  # The label that transformers leaves out of the loss.


class Batch(NamedTuple):
    input_ids: Tensor
    labels: Tensor


def collate(rows: list[dict[str, list[int]]]) -> Batch:
    passages = [torch.tensor(row["ids"]) for row in rows]
    # Padding is on the right, where a causal model cannot see it, so no mask is needed.
    return Batch(
        pad_sequence(passages, batch_first=True),
        pad_sequence(passages, batch_first=True, padding_value=IGNORED),
    )


def tokens(batch: Batch) -> int:
    """Those that the loss is a mean over: not the padding, nor the first of a passage."""
    return int((batch.labels[:, 1:] != IGNORED).sum())


def read_passages(path: Path | None, length: int) -> list[dict[str, list[int]]]:
    """The text's paragraphs, each once, in pieces of at most `length` tokens."""
    text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n"))
    encoded = AutoTokenizer.from_pretrained(MODEL)(list(paragraphs), verbose=False)["input_ids"]
    pieces = [ids[at : at + length] for ids in encoded for at in range(0, len(ids), length)]
    return [{"ids": piece} for piece in pieces if len(piece) > 1]


def train(args: argparse.Namespace) -> fl.Result:
    passages = read_passages(args.text, args.length)
    if len(passages) <= args.held_out:
        raise SystemExit(f"The text has just {len(passages)} passages. Lower --held-out.")
    train_set, val_set = passages[: -args.held_out], passages[-args.held_out :]
    # A large corpus would come from load_dataset(..., streaming=True), and be used in the same way.
    stream = Dataset.from_list(train_set).to_iterable_dataset().shuffle(seed=0, buffer_size=500)
    train_loader = DataLoader(stream, args.batch_size, collate_fn=collate)
    val_loader = fl.loader(val_set, args.batch_size, collate_fn=collate)

    torch.manual_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    adapter = fl.trainable(model)  # Its checkpoints leave out the frozen weights.
    model.to(args.device).train()  # from_pretrained() leaves it in eval mode.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=args.warm_up)

    def predict(batch: Batch) -> Tensor:
        loss: Tensor = model(batch.input_ids, labels=batch.labels, use_cache=False).loss
        return loss

    precision = None if args.device == "cpu" else torch.bfloat16  # Many CPUs are slow at it.
    forward = fl.on_device(predict, args.device, autocast=precision)
    # With size=tokens, accumulation and means are weighted by tokens, and `samples` counts them.
    step = fl.train_step(forward, model, optimizer, scheduler=warm_up, clip_norm=1.0, size=tokens)
    evaluator = fl.Loop(forward, size=tokens).using(
        fl.mean("loss"),
        fl.derived("perplexity", "loss", np.exp),
    )
    validate = Events.ITERATION_COMPLETED(every(samples=args.validate_every))
    trainer = fl.Loop(step).using(
        fl.smoothed("loss", decay=0.9),
        fl.require_finite(),
        fl.evaluate(
            "val",
            evaluator,
            val_loader,
            when=Events.STARTED | validate | Events.COMPLETED,
        ),
        fl.log(
            Events.ITERATION_COMPLETED,
            sinks.TensorBoard(args.out),
            probes.metrics(),
            probes.optimizer(optimizer),
            axis="samples",
        ),
        fl.log(validate, sinks.Console(), probes.metrics("val/perplexity"), axis="samples"),
        fl.time_limit(args.seconds),
        fl.checkpoint(
            args.out,
            {"model": adapter, "optimizer": optimizer, "warm_up": warm_up},
            resume=True,
            when=Events.ITERATION_COMPLETED(every(seconds=600)),
            keep=1,
        ),
        fl.keep_best(args.out, {"model": adapter}, "val/perplexity", mode="min"),
        fl.progress("loss"),
    )
    result = trainer.run(fl.grouped(train_loader, args.accumulate), samples=args.tokens)
    if result.status is not fl.Status.SUSPENDED:
        fl.load_checkpoint(fl.best_checkpoint(args.out), model)
        model.save_pretrained(str(args.out / "adapter"))
    return result


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's own help topics")
    parser.add_argument("--out", type=Path, default=Path("runs/gpt2"), help="logs and checkpoints")
    parser.add_argument("--tokens", type=int, default=20_000, help="the budget of the whole run")
    parser.add_argument("--seconds", type=float, default=3600, help="the limit of this sitting")
    parser.add_argument("--validate-every", type=int, default=5_000, metavar="TOKENS")
    parser.add_argument("--held-out", type=int, default=64, help="passages to validate on")
    parser.add_argument("--length", type=int, default=64, help="most tokens in a passage")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=4, help="batches in an update")
    parser.add_argument("--warm-up", type=int, default=10, metavar="UPDATES")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    result = train(parser.parse_args())
    if result.status is fl.Status.SUSPENDED:
        print(f"Out of time after {result.samples} tokens. Run the same command to resume.")
    else:
        first, *_, last = result.history["val/perplexity"]
        print(f"Perplexity went from {first.value:.1f} to {last.value:.1f}.")
    return result


if __name__ == "__main__":
    main()

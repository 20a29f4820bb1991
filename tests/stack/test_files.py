"""Files as other libraries and people write them; `trainable`; and `fnloop export`."""

import argparse
import pickle
import zipfile

import numpy as np
import pytest
import torch
from distributed.cluster import weights, wrapped
from kit import EPOCH, refused, run, warned
from models import assert_identical, batches, forward_of, noisy
from safetensors.torch import load_file, save_file
from torch import nn

import fnloop as fl
from fnloop import at, testing
from fnloop._cli.main import main


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loads(path, saved, **options):
    fl.load_checkpoint(path, model := network(1), **options)
    assert_identical(dict(model.state_dict()), dict(saved.state_dict()))


@pytest.mark.parametrize(
    "contents",
    [
        lambda state: {"epoch": 3, "model_state_dict": state, "loss": torch.ones(())},
        lambda state: {"state_dict": prefixed("module.", state), "best": 0.5},
        lambda state: {"net": prefixed("model._orig_mod.", state) | {"loss.weight": torch.ones(3)}},
        lambda state: {"state": {"network": state, "head": nn.Linear(2, 2).state_dict()}},
        lambda state: prefixed("backbone.", state),
        lambda state: {"net": state, "accuracy": np.mean([0.5]), "epoch": np.int64(3)},
        lambda state: {key: value for key, value in state.items() if "tracked" not in key},
    ],
)
@pytest.mark.parametrize("archive", [True, False])
def test_files_written_by_hand(tmp_path, contents, archive):
    state = contents(network().state_dict())
    torch.save(state, tmp_path / "a.pth", _use_new_zipfile_serialization=archive)
    assert_loads(tmp_path / "a.pth", network())


def test_of_several_that_fit_one_must_be_named(tmp_path):
    both = prefixed("student.", network().state_dict()) | prefixed(
        "teacher.", network(2).state_dict()
    )
    torch.save({"epoch": 1, "state_dict": both}, tmp_path / "a.pt")
    with refused(KeyError, "['state_dict.student', 'state_dict.teacher'] all fit"):
        fl.load_checkpoint(tmp_path / "a.pt", network())
    fl.load_checkpoint(tmp_path / "a.pt", {"teacher": (model := network(1))})
    assert_identical(model.state_dict(), network(2).state_dict())
    with refused(KeyError, "['epoch', 'state_dict']"):
        fl.load_checkpoint(tmp_path / "a.pt", nn.GRU(2, 2))


def test_loose_loading_names_what_it_left_out(tmp_path):
    state = network().state_dict() | {"2.bias": torch.ones(9), "extra": torch.ones(1)}
    del state["0.bias"]
    torch.save(state, tmp_path / "a.pt")
    with warned("not in the model: extra; not in the file: 0.bias; of another shape: 2.bias"):
        fl.load_checkpoint(tmp_path / "a.pt", model := network(1), strict=False)
    assert torch.equal(model[0].weight, state["0.weight"])


def test_a_loaded_optimizer_outlives_its_file(tmp_path):
    model = network()
    saved, loaded = (torch.optim.Adam(model.parameters()) for _ in range(2))
    fl.train_step(forward_of(model), model, saved)(batches(4)[0])
    torch.save({"optimizer_state_dict": saved.state_dict()}, tmp_path / "a.pt")
    fl.load_checkpoint(tmp_path / "a.pt", {"optimizer": loaded})
    (tmp_path / "a.pt").write_bytes(bytes(20_000))
    assert_identical(loaded.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_file_of_another_kind_is_named_and_not_called_damaged(tmp_path):
    torch.save({"args": argparse.Namespace(), "model": {}}, tmp_path / "namespace")
    torch.save(network(), tmp_path / "whole")
    torch.jit.script(network()).save(tmp_path / "script")
    (tmp_path / "pickle").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("weights.npy", "")
    for name, words in {
        "namespace": "argparse.Namespace",
        "whole": "Sequential",
        "script": "TorchScript",
        "pickle": "plain pickle",
        "pointer": "git-lfs",
        "zip": "weights.npy",
    }.items():
        with pytest.raises(ValueError, match=words) as caught:
            fl.load_checkpoint(tmp_path / name, network())
        assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


def test_safetensors(tmp_path):
    save_file(network().state_dict(), path := tmp_path / "a.safetensors")
    assert_loads(path, network())
    path.write_bytes(path.read_bytes()[:-9])
    with refused(ValueError, "damaged or cut short"):
        fl.load_checkpoint(path, network())


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    import lightning

    def optimizing(model):
        optimizer = torch.optim.Adam(model.parameters())
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    class Task(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch):
            return forward_of(self.net)(batch).loss

        def configure_optimizers(self):
            return [[each] for each in optimizing(self.net)]

    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **options)
    trainer.fit(task := Task(0.1), torch.utils.data.DataLoader(batches(4, 4), None))
    assert_loads(path := trainer.checkpoint_callback.best_model_path, task.net)
    optimizer, scheduler = optimizing(network())
    fl.load_checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler})
    assert (optimizer.state_dict()["state"][0]["step"], scheduler.last_epoch) == (4, 2)


def gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, **ends))


@pytest.mark.parametrize("how", ["whole", "in shards", "base model"])
def test_a_hugging_face_folder_with_tied_weights(tmp_path, how):
    saved = gpt2(0).transformer if how == "base model" else gpt2(0)
    saved.save_pretrained(tmp_path, max_shard_size="1KB" if how == "in shards" else "1GB")
    fl.load_checkpoint(tmp_path, model := gpt2(1))
    assert_identical(model.state_dict(), gpt2(0).state_dict())


def test_a_hugging_face_model_that_is_saved_under_other_names(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16}
    config = ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    (saved := ViTModel(config)).save_pretrained(tmp_path)
    fl.load_checkpoint(tmp_path, model := ViTModel(config))
    assert_identical(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_trainers_folder_with_an_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (16, 5))]
    options = TrainingArguments(tmp_path, max_steps=2, report_to=[], use_cpu=True)
    trainer = Trainer(get_peft_model(gpt2(0), LoraConfig()), options, train_dataset=data)
    trainer.train()
    with refused(IsADirectoryError, "['checkpoint-2']"):
        fl.load_checkpoint(tmp_path, gpt2(0))
    with refused(ValueError, "holds a peft adapter"):
        fl.load_checkpoint(tmp_path / "checkpoint-2", gpt2(0))
    model = get_peft_model(gpt2(0), LoraConfig())
    groups = [{"params": [p for p in model.parameters() if p.requires_grad]}, {"params": []}]
    optimizer = torch.optim.AdamW(groups)
    fl.load_checkpoint(tmp_path / "checkpoint-2", {"model": model, "optimizer": optimizer})
    assert_identical(model.state_dict(), trainer.model.state_dict())
    assert optimizer.state_dict()["state"][0]["step"] == 2


def fine_tune(folder, *plans, seed=0, kind=None, epochs=3):
    model = network(seed)
    model[0].requires_grad_(False)
    model = wrapped(model, kind) if kind else model
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": fl.trainable(model), "optimizer": optimizer}
    plans = [plan(model) for plan in plans]
    fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
        batches(4, 4, 4), fl.checkpoint(folder, state, resume=True), *plans, epochs=epochs
    )
    return weights(model)


def test_trainable_saves_only_what_trains_and_checks_the_rest(tmp_path):
    trained = fine_tune(tmp_path)
    path = fl.latest_checkpoint(tmp_path)
    assert {*trained} - {*torch.load(path)["model"]} == {"0.weight", "0.bias"}
    fl.load_checkpoint(path, {"model": (model := network())})
    assert_identical(weights(model), trained)
    with refused(ValueError, "the frozen 0.weight is not what it was"):
        fine_tune(tmp_path, seed=1, epochs=4)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: fl.on(EPOCH(at(1)), lambda m: model[0].requires_grad_(True) and None),
        lambda model: fl.on(EPOCH(at(1)), lambda m: model[2].bias.requires_grad_(False).sum()),
        lambda model: fl.on(EPOCH, lambda m: model[0].weight.mul_(0.5).sum()),
    ],
    ids=["unfrozen", "frozen", "changed"],
)
def test_trainable_follows_the_run(change):
    testing.check_resume(lambda folder: fine_tune(folder, change))


def resumed_fine_tune(folder, kind):
    fine_tune(folder / "a", kind=kind, epochs=1)
    return fine_tune(folder / "a", kind=kind), fine_tune(folder / "b", kind=kind)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_trainable_on_two_ranks_and_its_export(two, tmp_path, kind):
    resumed, whole = two(resumed_fine_tune, tmp_path, kind)[0]
    assert_identical(resumed, whole)
    out = tmp_path / "out.safetensors"
    assert main(["export", str(tmp_path / "a"), str(out)]) == 0
    assert_identical(sorted(load_file(out).items()), sorted(whole.items())[2:])


def test_export(tmp_path, capsys):
    model = gpt2(0)
    state = {"net": model, "optimizer": torch.optim.SGD(noisy().parameters())}
    run(1, fl.keep_best(tmp_path, state, "a", mode="min"), fl.mean("a", float))
    command = ["export", str(fl.best_checkpoint(tmp_path)), str(tmp_path / "model.safetensors")]
    assert main(command) == 2
    assert "Choose a model among ['net', 'optimizer']" in capsys.readouterr().err
    assert main([*command[:2], command[1]]) == 2
    assert main([*command, "--key", "net"]) == 0
    model.config.save_pretrained(tmp_path)
    assert_identical(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())

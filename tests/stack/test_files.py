"""Files as other libraries and people write them; `trainable`; and `fnloop export`."""

import argparse
import importlib
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed.cluster import weights, wrapped
from kit import EPOCH, refused, run, warned
from models import assert_identical, batches, forward_of, noisy, scripted, state_of
from omegaconf import OmegaConf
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
        lambda state: {"model": state, "args": argparse.Namespace(out=Path("a")), "x": np.ones(3)},
        lambda state: {"state_dict": state, "cfg": OmegaConf.create({"a": [1, {"b": 2}]})},
        lambda state: [state, 3],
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
    torch.save({"epoch": 1, "model": network()}, tmp_path / "inside")
    torch.save(network(), tmp_path / "whole")
    torch.jit.script(network()).save(tmp_path / "script")
    (tmp_path / "pickle").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("weights.npy", "")
    for name, words in {
        "inside": "Sequential",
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
    state = {"net": model, "other": noisy()}
    run(1, fl.keep_best(tmp_path, state, "a", mode="min"), fl.mean("a", float))
    command = ["export", str(fl.best_checkpoint(tmp_path)), str(tmp_path / "model.safetensors")]
    assert main(command) == 2
    assert "Choose a model among ['net', 'other']" in capsys.readouterr().err
    assert main([*command[:2], command[1]]) == 2
    assert main([*command, "--key", "net"]) == 0
    model.config.save_pretrained(tmp_path)
    assert_identical(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("archive", [True, False])
def test_a_file_of_pickle_protocol_4(tmp_path, archive):
    options = {"pickle_protocol": 4, "_use_new_zipfile_serialization": archive}
    torch.save({"model": network().state_dict()}, tmp_path / "a.pt", **options)
    assert_loads(tmp_path / "a.pt", network())


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_that_a_file_names_is_imported_or_run(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Settings: pass")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("named_by_a_file").Settings()
    state = {"model": network().state_dict(), "a": settings, "b": Touching(tmp_path / "ran")}
    torch.save(state, tmp_path / "a.pt")
    dcp.save(state, checkpoint_id=tmp_path / "folder")
    del sys.modules["named_by_a_file"]
    for name in ("a.pt", "folder"):
        assert_loads(tmp_path / name, network())
        assert fl.inspect_checkpoints(tmp_path / name)["objects"]["a"]["class"].endswith("Settings")
    assert ("named_by_a_file" in sys.modules, (tmp_path / "ran").exists()) == (False, False)


def test_a_folder_of_torch_distributed_with_an_optimizer(tmp_path):
    model = network()
    saved, loaded = (torch.optim.Adam(model.parameters(), lr) for lr in (0.1, 0.2))
    fl.train_step(forward_of(model), model, saved)(batches(4)[0])
    state = {"app": {"model": model.state_dict(), "optim": saved.state_dict()}}
    dcp.save(state, checkpoint_id=tmp_path)
    assert_loads(tmp_path, model)
    fl.load_checkpoint(tmp_path, {"optimizer": loaded})
    assert_identical(loaded.state_dict(), saved.state_dict())


def test_every_reader_takes_what_the_others_take(tmp_path):
    state = network().state_dict()
    torch.save({"net": state, "args": argparse.Namespace(), "best": torch.ones(())}, tmp_path / "a")
    (tmp_path / "b").mkdir()
    save_file(state, tmp_path / "b" / "diffusion_pytorch_model.fp16.safetensors")
    run(1, fl.checkpoint(tmp_path / "c", {"model": network()}, resume=True))
    for name in "abc":
        place, out = str(tmp_path / name), str(tmp_path / f"{name}.safetensors")
        assert_loads(place, network())
        assert [
            main(c) for c in (["inspect", place], ["diff", place, place], ["export", place, out])
        ] == [0] * 3
        assert_identical(load_file(out), dict(state))
    torch.save(network(1).state_dict(), tmp_path / "d")
    assert "0.weight" in fl.diff_checkpoints(tmp_path / "a.safetensors", tmp_path / "d")


def test_a_pipeline_of_diffusers(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    for name, model in {"unet": network(), "vae": nn.Linear(2, 2)}.items():
        (tmp_path / name).mkdir()
        save_file(model.state_dict(), tmp_path / name / "diffusion_pytorch_model.safetensors")
    assert_loads(tmp_path, network())


@pytest.mark.parametrize("alike", [False, True])
def test_an_accelerate_folder_with_two_models(tmp_path, alike):
    from accelerate import Accelerator

    def pair(seed):
        return network(seed), network(seed + 1) if alike else nn.Linear(2, 2)

    accelerator = Accelerator(cpu=True)
    saved, (first, second) = accelerator.prepare(*pair(0)), pair(5)
    accelerator.save_state(tmp_path)
    if alike:
        for state in (second, {"generator": first, "critic": second}):
            with refused(KeyError, "['model', 'model_1'] all fit"):
                fl.load_checkpoint(tmp_path, state)
        fl.load_checkpoint(tmp_path, {"model": first, "model_1": second})
    else:
        fl.load_checkpoint(tmp_path, second)
        fl.load_checkpoint(tmp_path, {"generator": first})
    assert_identical(state_of(first, second), state_of(*saved))


def published(kind):
    """Small models in the shape of distilgpt2, t5-small and MiniLM, and their files' old keys."""
    import transformers as hf

    if kind == "gpt2":
        return gpt2(0), {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    if kind == "t5":
        config = hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
        return hf.T5ForConditionalGeneration(config), {unused: torch.ones(32, 2)}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return hf.BertModel(config), {"embeddings.position_ids": torch.arange(512)[None]}


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
def test_a_published_folder_with_old_buffers(tmp_path, kind):
    saved, old = published(kind)
    saved.save_pretrained(tmp_path)
    save_file(load_file(path := tmp_path / "model.safetensors") | old, path, {"format": "pt"})
    for place in (tmp_path, path):
        fl.load_checkpoint(place, model := type(saved)(saved.config))
        assert_identical(model.state_dict(), type(saved).from_pretrained(tmp_path).state_dict())


def adapted(name="default", **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True} | options
    return get_peft_model(gpt2(0), LoraConfig(**options), name)


def outputs_of(model):
    return model.eval()(torch.arange(6)[None]).logits


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"lora_alpha": 3}, "lora_alpha is 8 there and 3 here"),
        ({"use_rslora": True}, "use_rslora"),
        ({"target_modules": ["c_attn", "c_fc"]}, "target_modules"),
    ],
)
def test_an_adapter_that_would_give_other_outputs_is_refused(tmp_path, other, words):
    adapted(init_lora_weights=False).save_pretrained(tmp_path)
    before = state_of(model := adapted(**other))
    with refused(ValueError, words):
        fl.load_checkpoint(tmp_path, model)
    assert_identical(state_of(model), before)


@pytest.mark.parametrize(("theirs", "ours"), [("a", "a"), ("a", "default"), ("default", "b")])
def test_an_adapter_with_a_name(tmp_path, theirs, ours):
    (saved := adapted(theirs, init_lora_weights=False)).save_pretrained(tmp_path)
    fl.load_checkpoint(tmp_path, model := adapted(ours))
    assert_identical(outputs_of(model), outputs_of(saved))


@pytest.mark.parametrize("kind", ["whole", "adapter", "trainable adapter"])
def test_the_best_file_exports_to_a_folder_that_from_pretrained_opens(tmp_path, kind):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = gpt2(0) if kind == "whole" else adapted("mine", modules_to_save=["ln_f"])
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
    step = fl.train_step(lambda ids: model.train()(ids, labels=ids), model, optimizer)
    state = {"model": fl.trainable(model)} if kind == "trainable adapter" else None
    fl.Loop(step).run(
        [torch.arange(6)[None]],
        scripted("score", 1, 3, 2),
        fl.on(EPOCH, lambda m: outputs.append(outputs_of(model).detach())),
        fl.keep_best(tmp_path / "run", state, "score", mode="max"),
        fl.checkpoint(tmp_path / "run", resume=True),
        epochs=3,
    )
    command = ["export", "--best", str(tmp_path / "run"), str(out := tmp_path / "out")]
    assert (main(command), main(command)) == (0, 2)
    opened = (
        AutoModelForCausalLM.from_pretrained(out)
        if kind == "whole"
        else PeftModel.from_pretrained(gpt2(0), out)
    )
    assert_identical(outputs_of(opened), outputs[1])
    assert not torch.equal(outputs[1], outputs[2])
    assert kind != "whole" or opened.lm_head.weight is opened.transformer.wte.weight


def test_a_folder_is_made_only_of_a_whole_hugging_face_model(tmp_path):
    partial = gpt2(0)
    partial.transformer.wpe.requires_grad_(False)
    run(1, fl.checkpoint(tmp_path, {"a": network(), "b": fl.trainable(partial)}, resume=True))
    for key, words in {"a": "ends in .safetensors", "b": "lacks transformer.wpe.weight"}.items():
        with refused(ValueError, words):
            fl.export_checkpoint(tmp_path, tmp_path / "out", key)


def trained_and_exported(model, folder):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    step = fl.train_step(lambda ids: model.train()(ids, labels=ids), model, optimizer)
    fl.Loop(step).run([torch.arange(6)[None]], fl.checkpoint(folder / "run", resume=True))
    fl.export_checkpoint(folder / "run", folder / "out")
    return folder / "out"


def test_an_exported_adapter_has_the_embeddings_of_added_tokens(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    def resized():
        base = type(gpt2(0)).from_pretrained(tmp_path / "base")
        torch.seed()
        base.resize_token_embeddings(21, mean_resizing=False)
        return base

    gpt2(0).save_pretrained(tmp_path / "base")
    model = get_peft_model(resized(), LoraConfig(r=2, fan_in_fan_out=True))
    opened = PeftModel.from_pretrained(resized(), trained_and_exported(model, tmp_path))
    assert_identical(outputs_of(opened), outputs_of(model))


def test_an_adapter_is_not_exported_without_other_weights_that_trained(tmp_path):
    (model := adapted()).transformer.ln_f.requires_grad_(True)
    with refused(ValueError, "also trained base_model.model.transformer.ln_f.weight"):
        trained_and_exported(model, tmp_path)


def test_of_several_models_the_best_must_be_named(tmp_path):
    best = fl.keep_best(tmp_path, {"model": network(), "ema": network(1)}, "score", mode="max")
    run(1, scripted("score", 1), best)
    with refused(ValueError, "['model', 'ema']. Name the one that earned the score"):
        fl.export_checkpoint(tmp_path, tmp_path / "a.safetensors", best=True)


def test_export_finds_the_one_model_among_callbacks_and_drops_its_wrapper(tmp_path):
    callback = {"monitor": "loss", "path": "a", "score": torch.tensor(1.0)}
    saved = {
        "state_dict": prefixed("module.", network().state_dict()),
        "callbacks": {"a": callback},
    }
    torch.save(saved, tmp_path / "a.ckpt")
    fl.export_checkpoint(tmp_path / "a.ckpt", out := tmp_path / "a.safetensors")
    assert load_file(out).keys() == network().state_dict().keys()


def test_diff_compares_the_objects_and_the_config_beside_the_weights(tmp_path):
    for name, n in {"a": 0, "b": 1, "c": 0}.items():
        beside = {"mean": np.full(3, n), "args": argparse.Namespace(lr=n)}
        torch.save({"model": state_of(network()), **beside}, tmp_path / f"{name}.pt")
        (model := gpt2(0)).config.layer_norm_epsilon = n + 0.5
        model.save_pretrained(tmp_path / name)
    assert fl.diff_checkpoints(tmp_path / "a.pt", tmp_path / "b.pt").keys() == {"mean", "args"}
    assert [*fl.diff_checkpoints(tmp_path / "a", tmp_path / "b")] == [
        "config.json/layer_norm_epsilon"
    ]
    assert not fl.diff_checkpoints(tmp_path / "a.pt", tmp_path / "c.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_schedulers_with_a_counter_or_with_empty_entries(tmp_path):
    def made(steps):
        optimizer, kinds = torch.optim.SGD(network().parameters()), torch.optim.lr_scheduler
        both = kinds.MultiStepLR(optimizer, [3]), kinds.LambdaLR(optimizer, lambda n: 1)
        optimizer.step()
        for each in both * steps:
            each.step()
        return both

    (counting, function), loaded = made(2), made(0)
    torch.save({"s": counting.state_dict(), "args": argparse.Namespace()}, tmp_path / "a.pt")
    dcp.save({"s": function.state_dict() | {"lr_lambdas": [{}]}}, checkpoint_id=tmp_path / "b")
    fl.load_checkpoint(tmp_path / "a.pt", {"s": loaded[0]})
    fl.load_checkpoint(tmp_path / "b", {"s": loaded[1]})
    assert [each.last_epoch for each in loaded] == [2, 2]

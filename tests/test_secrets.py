"""One rule keeps secrets out of checkpoints and trackers."""

import argparse
from pathlib import Path

import pytest
from kit import STEP, reply, run
from release.stored import unpack

import fnloop as fl
from fnloop import Events, at, probes, sinks

SECRETS = [
    {"hub_token": "hf_SECRET"},
    {"token": "SECRET"},
    {"slack": {"botToken": "SECRET"}},
    {"OPENAI_API_KEY": "SECRET"},
    {"a": [{"b": {"password": "a SECRET"}}]},
    {"credentials": {"blob": "SECRET"}},
    {"api_keys": ["SECRET", "SECRET"]},
    {"storage": argparse.Namespace(aws_secret_access_key="SECRET")},
    {"db": "postgres://me:SE@SECRET@db/x"},
    {"data": "s3://me:ab/SECRET@bucket/x"},
    {"data": Path("https://me:SECRET@host/x")},
    {"my_service_token": "SECRET123"},
    {"db": "redis://:SECRET@db"},
    {"db": "host=db password=SECRET user=me"},
    {"repo": "https://SECRETSECRETSECRET@github.com/a/b"},
    {"urls": ["https://host/a?x=1&X-Amz-Signature=SECRET&y=2"]},
    {"argv": ["--lr", "0.1", "--api-key", "SECRET"]},
    {"command": "train.py --hf_token SECRET --lr 1"},
    {"headers": {"X": "Bearer SECRETSECRET"}},
    {"x": "hf_" + "SECRET" * 6},
]
SETTINGS = {
    "max_tokens": 77,
    "tokenizer": "bpe",
    "pad_token": "PAD_",
    "eos_token": "</s>",
    "eos_token_id": 2,
    "extra_token": "<cat-toy>",
    "special_tokens": ["[CLS]", "word"],
    "use_auth_token": True,
    "hub_token": None,
    "text_key": "sentence",
    "key": "model",
    "password_file": "a/b",
    "forward_pass": "fast",
    "url": "https://host:8080/a@b?x=1",
    "remote": "ssh://git@host/a",
    "pool_token": "mean",
    "prompt": "Predict the next token: given the text",
    "author": "me",
}


def written(folder, config, *plans):
    memory = sinks.Memory()
    log = fl.log(Events.STARTED, memory, probes.hyperparameters(config))
    run(2, log, fl.checkpoint(folder, {}, resume=True, config=config), *plans)
    return {record.tag: record.value for _, record in memory.records}


@pytest.mark.parametrize("config", SECRETS, ids=str)
def test_a_secret_is_hidden(tmp_path, config):
    logged = str(written(tmp_path, config))
    assert ("SECRET" in logged, "***" in logged) == (False, True)
    assert b"SECRET" not in fl.latest_checkpoint(tmp_path).read_bytes()


def test_settings_stay(tmp_path):
    logged = written(tmp_path, SETTINGS)
    assert logged == SETTINGS | {"special_tokens": "['[CLS]', 'word']"}
    assert fl.inspect_checkpoints(tmp_path)["config"] == SETTINGS


def test_a_changed_secret_is_no_other_experiment(tmp_path):
    first = {"token": "first", "api_key": None, "db": "postgres://me:first@db/x"}
    written(tmp_path, first, reply(STEP(at(1)), fl.Suspend()))
    written(tmp_path, {"token": "second", "api_key": "new", "db": "postgres://me:second@db/x"})
    assert fl.inspect_checkpoints(tmp_path)["config"]["db"] == "postgres://me:***@db/x"


def test_an_earlier_releases_secret_is_not_shown(tmp_path):
    unpack("a12dbf1", "rolled-back", tmp_path)
    assert fl.inspect_checkpoints(tmp_path)["config"]["data"]["hub_token"] == "***"

"""Which modules' objects and code can hold the state of a training run."""

import argparse
import enum
import functools
import os
import sys
import sysconfig
from collections import UserDict, UserList
from collections.abc import Callable
from types import SimpleNamespace
from typing import Final, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class Role(enum.IntEnum):
    OPAQUE = 0
    """Its objects are not looked into: bars, loggers, trackers, files, locks and timers."""
    CARRIER = 1
    """Its objects lead to the user's, but their own attributes belong to one process."""
    FRAMEWORK = 2
    """Its objects hold state, but its large code keeps none in global variables."""
    USER = 3
    """Any other code, wherever it is installed."""


_ROLES: Final = {
    Role.OPAQUE: """
        clearml mlflow polyaxon traceml visdom wandb optuna ray fsspec comet_ml neptune aim loguru
        tensorboard tensorboardX matplotlib IPython ipykernel ipywidgets rich tqdm pandas pyarrow
        numpy PIL h5py filelock psutil requests urllib3 httpx boto3 botocore huggingface_hub
        pytest _pytest hypothesis tokenizers ignite.handlers.tqdm_logger ignite.handlers.timing
        torch._C torch._dynamo torch._inductor torch._ops torch.autograd torch.amp.autocast_mode
        torch.cuda torch.distributed torch.fx torch.profiler torch.utils.tensorboard
        fnloop.sinks fnloop._logging fnloop._interpreter fnloop._checkpoint.stores fnloop._state
        fnloop._language.moments fnloop._attachments fnloop._debug
        """,
    Role.CARRIER: """
        fnloop accelerate lightning.fabric lightning_fabric torchdata datasets grain litdata
        streaming webdataset ignite.engine torch.utils.data.dataloader torch.nn.parallel torch.jit
        torch.distributed.optim fnloop._interpreter.config fnloop._state.objects
        """,
    Role.FRAMEWORK: """
        torch torch.distributed.algorithms torch.distributed.fsdp._fully_shard._fully_shard
        torchvision torchaudio torchmetrics torch_geometric ignite lightning pytorch_lightning
        transformers diffusers peft timm sklearn scipy sympy einops gymnasium gym omegaconf hydra
        albumentations kornia cv2 attr attrs pydantic yaml safetensors triton
        """,
    Role.USER: "fnloop.demo",
}
_BY_MODULE: Final = {name: role for role, names in _ROLES.items() for name in names.split()}
_PLAIN_HOLDERS: Final = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
_STANDARD_LIBRARY: Final = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def role_of(module: str) -> Role:
    """The role of the longest listed package that the module is in."""
    if ".tokenization_" in module:  # A tokenizer changes only its caches.
        return Role.OPAQUE
    package = module
    while package:
        if package in _BY_MODULE:
            return _BY_MODULE[package]
        package = package.rpartition(".")[0]
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return Role.USER
    path = getattr(sys.modules.get(module), "__file__", None)  # A script may be called `code.py`.
    is_standard = not isinstance(path, str) or path.startswith(_STANDARD_LIBRARY)
    return Role.OPAQUE if is_standard or "lib-dynload" in str(path) else Role.USER


def by_class(fn: Callable[P, T]) -> Callable[P, T]:
    """Remember the answers for classes. mypy does not take a class for hashable."""
    return cast("Callable[P, T]", functools.lru_cache(maxsize=4096)(fn))


@by_class
def role_of_class(kind: type) -> Role:
    role = role_of(str(kind.__module__))
    return max(role, Role.FRAMEWORK) if issubclass(kind, _PLAIN_HOLDERS) else role


@by_class
def ends_when_dropped(kind: type) -> bool:
    """torchdata's nodes stop a pass's threads by dropping its iterator, so it must not be held."""
    is_an_iterator = hasattr(kind, "__next__") and hasattr(kind, "__del__")
    return is_an_iterator and str(kind.__module__).startswith("torchdata.nodes.")


def is_ours(module: object) -> bool:
    return str(module).startswith("fnloop.") and module != "fnloop.demo"


@functools.cache
def is_local(module: str) -> bool:
    """Whether a module is part of the script, and not installed."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return role_of(module) is Role.USER and "-packages" not in str(path)

"""Lightning, without its chatter."""

import logging
import warnings

import lightning

for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def quiet_trainer(**options):
    return lightning.Trainer(accelerator="cpu", enable_checkpointing=False, **options)

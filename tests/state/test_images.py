"""Pillow's images that a run makes are state."""

import types

import numpy as np
import pandas as pd
import pytest
from checkpoint.pausing import assert_resumes
from kit import STEP
from PIL import Image

import fnloop as fl

PIXELS = np.arange(9 * 9 * 3, dtype=np.uint8).reshape(9, 9, 3)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I", "F"])
@pytest.mark.parametrize("holder", [list, pd.Series])
def test_images_that_the_run_resizes(tmp_path, mode, holder):
    def train(folder, *plans):
        first = Image.fromarray(PIXELS).convert(mode)
        first.info["dpi"] = (72, 72)
        held = types.SimpleNamespace(images=holder([first, first.rotate(90)]))

        def step(n):
            held.images = holder([each.resize((each.width - 1, 5)) for each in held.images])

        fl.Loop(step).run(range(3), fl.checkpoint(folder, resume=True, when=STEP), *plans)
        return [(e.mode, e.size, e.tobytes(), e.getpalette(), e.info) for e in held.images]

    assert_resumes(train, tmp_path, at=(1, 2))


def test_a_save_reads_no_images_file_and_survives_a_closed_one(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "image.png")
    held = {}

    def step(n):
        held["unread"], held["closed"] = Image.open(path), Image.fromarray(PIXELS)
        held["closed"].close()

    fl.Loop(step).run([1], fl.checkpoint(tmp_path / "run", resume=True))
    with held["unread"] as image:
        assert image.tile

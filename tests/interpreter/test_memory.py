import gc
import weakref

import pytest
from models import batches, forward_of, linear
from torch.optim import SGD

import fnloop as fl
from fnloop import Events, probes, sinks


class Data(list):
    pass


@pytest.mark.parametrize("ending", [None, fl.Suspend(), fl.Stop()])
def test_a_run_leaves_its_data_and_model_in_no_cycle(tmp_path, ending):
    """A loader's workers and a model's memory must not wait for the garbage collector."""

    def train():
        data, model = Data(batches(4, 4)), linear()
        optimizer, forward = SGD(model.parameters()), forward_of(model)
        loss, state = fl.mean("loss", lambda out: out.loss), {"m": model, "o": optimizer}
        result = fl.Loop(fl.train_step(forward, model, optimizer)).run(
            data,
            loss,
            fl.evaluate("val", fl.Loop(forward).using(loss), data, model=model),
            fl.log(Events.ITERATION_COMPLETED, sinks.TensorBoard(tmp_path), probes.metrics()),
            fl.checkpoint(tmp_path, state, resume=True),
            fl.keep_best(tmp_path, state, "val/loss", mode="min"),
            fl.progress(),
            fl.on(Events.ITERATION_COMPLETED(fl.at(3)), lambda moment: ending),
            epochs=2,
        )
        assert result.iteration >= 3
        return weakref.ref(data), weakref.ref(model)

    SGD(linear().parameters())  # The first optimizer imports much, and keeps its caller alive.
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()

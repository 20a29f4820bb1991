from tensorboard.compat.proto.summary_pb2 import Summary

class Event:
    wall_time: float
    step: int
    def __init__(self, *, wall_time: float = ..., step: int = ...) -> None: ...
    @property
    def summary(self) -> Summary: ...

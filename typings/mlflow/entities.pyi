from collections.abc import Sequence
from typing import type_check_only

class Metric:
    key: str
    step: int
    def __init__(self, key: str, value: float, timestamp: int, step: int) -> None: ...

class Param:
    def __init__(self, key: str, value: str) -> None: ...

class Experiment:
    experiment_id: str
    lifecycle_stage: str

class RunInfo:
    run_id: str
    artifact_uri: str
    lifecycle_stage: str

@type_check_only
class _ProtoRunData:
    metrics: Sequence[Metric]

class RunData:
    params: dict[str, str]
    def to_proto(self) -> _ProtoRunData: ...

class Run:
    info: RunInfo
    data: RunData

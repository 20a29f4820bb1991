"""What a run changes in the values that its scopes have made, which a restart makes anew."""

from fnloop._interpreter.run import Run
from fnloop._language.plan import Scope
from fnloop._state.baseline import Baseline
from fnloop._state.libraries import is_ours
from fnloop._state.objects.stateful import Host, is_stateful


def baseline_of_scopes(run: Run, known: Baseline) -> Baseline | None:
    """It leaves out what `known` follows, and the values that are saved under a scope's name."""
    roots = [
        (f"scope:{scope.name or type(value).__name__}", value)
        for scope, value in run.state.live.items()
        if isinstance(scope, Scope)
        and not (scope.name and is_stateful(value))
        and not is_ours(type(value).__module__)
        and not is_ours(getattr(scope.factory, "__module__", None))
        and (scope.key is None or run.config.parent is None)  # It would be the outer run's.
    ]
    covered: list[object] = []
    for scope, value in run.state.live.items():
        if isinstance(scope, Scope) and isinstance(value, Host):
            handlers, saved = value.hosted()
            roots.append((f"scope:{scope.name}", tuple(handlers)))
            covered += saved
    return Baseline(roots, without=[*known.values(), *covered]) if roots else None

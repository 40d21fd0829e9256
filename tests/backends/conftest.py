import pytest

from attn_dispatch.core.plan_cache import forget_plans


@pytest.fixture
def schedules(monkeypatch):
    """Collect the schedule of each launch, and cut even the shortest sequences."""
    from attn_dispatch.backends.triton.kernels import splits

    made, schedule_for = [], splits.schedule_for
    monkeypatch.setattr(
        splits, "schedule_for", lambda *args: made.append(schedule_for(*args)) or made[-1]
    )
    for name, value in {"_MIN_KEYS": 0, "_MIN_KEYS_PER_ROW": 0, "_FULL_WAVES": 2}.items():
        monkeypatch.setattr(splits, name, value)
    forget_plans()
    return made

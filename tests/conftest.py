from hypothesis import HealthCheck, settings

untimed = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", untimed, max_examples=100, derandomize=True)
settings.register_profile("long", untimed, max_examples=2_000, derandomize=False, print_blob=True)
settings.load_profile("quick")  # --hypothesis-profile is applied later, and wins.

from typing import type_check_only

@type_check_only
class _ClientConfig:
    is_managed: bool | None

CLIENT_CONFIG: _ClientConfig

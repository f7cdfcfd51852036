from typing import Any

from static_fns._common import Healthy


def healthy(task: Any) -> Healthy:
    return lambda obs: abs(obs[:, 1]) <= 0.2

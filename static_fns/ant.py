from typing import Any

from static_fns._common import Healthy, height_index


def healthy(task: Any) -> Healthy:
    z = height_index(task, planar_axes=2)
    low, high = task._healthy_z_range
    return lambda obs: (low <= obs[:, z]) & (obs[:, z] <= high)

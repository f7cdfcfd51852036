from typing import Any

from static_fns._common import Healthy, height_index, inside


def healthy(task: Any) -> Healthy:
    z = height_index(task, planar_axes=2)
    return lambda obs: inside(obs[:, z], task._healthy_z_range)

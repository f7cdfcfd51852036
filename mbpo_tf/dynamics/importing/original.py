"""`BNN.mat` files of the original MBPO code (Janner et al., 2019)."""

import re
from pathlib import Path

from mbpo_tf.dynamics.files import SavedModel
from mbpo_tf.dynamics.importing.assembly import assemble, importing


def import_original(path: Path) -> SavedModel:
    from scipy.io import loadmat

    with importing(path, "a model of the original MBPO; MOPO's, with a separate variance head, do not fit"):
        numbered = {int(key): array for key, array in loadmat(path).items() if key.isdecimal()}
        if len(numbered) < 8:
            raise ValueError(f"it holds {len(numbered)} numbered arrays")
        mean, std, *parameters, high, low = (numbered[number] for number in range(len(numbered)))
        layers = list(zip(parameters[::2], parameters[1::2], strict=True))
        return assemble(mean, std, layers, (low, high), elites=None, activation=_activation(path, len(layers)))


def _activation(path: Path, layers: int) -> str:
    """From the `.nns` file beside it, if there is one. Its lines look like Python, and are only ever searched."""
    listing = path.with_suffix(".nns")
    if not listing.is_file():
        return "swish"
    names = re.findall(r"activation\s*=\s*['\"]?(\w+)", listing.read_bytes().replace(b"\0", b"").decode("latin-1"))
    if len(names) != layers or len(set(names[:-1])) != 1 or names[-1] != "None":
        raise ValueError(f"{listing.name} lists the activations {names} for {layers} layers")
    return str(names[0]).lower()

"""The process behind each run of a sweep: `mbpo-train --resume RUN`, which stops when its standard input closes."""

import os
import signal
import sys
import threading
from pathlib import Path

from mbpo_tf.cli.main import mbpo_train
from mbpo_tf.core.trust import EVERYTHING
from mbpo_tf.study.launchers import wait_until_released


def _stop_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    wait_until_released([Path(sys.argv[1])])  # after a retry, the previous process may still be saving
    sys.argv[1:1] = "--trust", EVERYTHING, "--resume"  # the sweep wrote this config from its own command
    sys.exit(mbpo_train())

import sys

from mbpo_tf.cli.main import mbpo

sys.exit(mbpo())

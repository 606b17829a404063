"""``isoshard.load_data``. A script calls it before ``run``, so under torchrun other machines wait for it."""

from isoshard.data import cache
from isoshard.mesh.launch.join import keeping_others_waiting

load_data = keeping_others_waiting()(cache.load_data)

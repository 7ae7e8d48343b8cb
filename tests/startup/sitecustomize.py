"""What every Python process of the tests runs first, since conftest.py puts this folder on PYTHONPATH."""

import gc

# Importing torch and transformers would set off several full collections, which take a sixth of its time.
gc.set_threshold(*gc.get_threshold()[:2], 200)

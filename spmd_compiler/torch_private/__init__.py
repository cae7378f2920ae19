"""Every use of torch's private API, so that following a torch release changes this folder alone.

It may import no other folder. Import its submodules: the only name here is `pytree`, which is torch's own module.
"""

import torch.utils._pytree as pytree

from spmd_compiler.torch_private import cache_folder

__all__ = ["pytree"]

# Importing Dynamo raises if it cannot make the cache folder. Where the folder can be written, this changes nothing.
cache_folder.replace_unwritable_cache()

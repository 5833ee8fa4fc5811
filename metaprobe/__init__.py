"""Does a language model carry a signal of its own reliability, and does it use it?"""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each loads on first use, so that importing the package costs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

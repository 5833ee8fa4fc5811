"""Does a language model carry a signal of its own reliability, and does it use it?"""

__version__ = "0.1.0"

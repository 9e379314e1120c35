"""Components for visible-infrared person re-identification.

Import what you need from the subpackages; this one loads none of them.
"""

__version__ = "0.3.0.dev0"

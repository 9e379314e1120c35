"""A gallery of known people that grows, forgets, is saved, and answers searches."""

from vireid.search._gallery import Gallery
from vireid.search._matching import Calibration, Match

__all__ = ["Calibration", "Gallery", "Match"]

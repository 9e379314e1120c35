"""train.py with a narrow backbone, for tests that need a process of their own.

If KILL_AT is "step N" or "save N", the process dies abruptly in its Nth step or save.
"""

import itertools
import os

import torchvision
import train

from tests.models.small import narrow_resnet

if __name__ == "__main__":
    torchvision.models.get_model = lambda _: narrow_resnet()
    if "KILL_AT" in os.environ:
        moment, number = os.environ["KILL_AT"].split()
        owner, name = (train.Trainer, "step") if moment == "step" else (os, "fsync")
        original, calls = getattr(owner, name), itertools.count(1)

        def dying(*arguments):
            if next(calls) == int(number):
                if moment == "save":
                    os.ftruncate(arguments[0], 1000)
                os._exit(9)
            return original(*arguments)

        setattr(owner, name, dying)
    train.main()

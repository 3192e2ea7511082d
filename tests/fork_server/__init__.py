"""Saves a test job the importing and the freeing of torch, which are most of its time.

The launcher, the keeper, the scout and the ranks are the real ones. Only the start of the scout's interpreter is
replaced: it is a fork of a server that has installed the probe, imported torch, and not yet begun `train.py`.

    server.py -> a waiter, which reports the exit code -> the launcher -> the keeper -> the scout

The last three are forked ahead in that order, since the keeper must be the scout's parent. Then the launcher and the
keeper execute their usual commands. launcher.py hands each of the two others its command when its turn comes.
"""

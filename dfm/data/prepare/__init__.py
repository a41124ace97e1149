"""A folder of captioned videos and images becomes a dataset."""

from dfm.data.prepare.run import Prepared, prepare

__all__ = ["Prepared", "prepare"]

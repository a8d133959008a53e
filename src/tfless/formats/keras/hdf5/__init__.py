"""HDF5, as far as Keras needs it: `walker` reads what Keras writes, and h5py does the rest."""

from __future__ import annotations

from tfless.errors import Error
from tfless.formats.keras.hdf5.contents import Contents, OutsideSubset
from tfless.formats.keras.hdf5.walker import SIGNATURE, Walker
from tfless.storage.source import Source

# After a block of the user's own, the signature is at 512 bytes or a doubling of that.
_SIGNATURE_PLACES = [0] + [512 << doubling for doubling in range(7)]


def is_hdf5(source: Source) -> bool:
    head = source.head(_SIGNATURE_PLACES[-1] + len(SIGNATURE))
    return any(head.startswith(SIGNATURE, place) for place in _SIGNATURE_PLACES)


def read_contents(source: Source) -> Contents:
    try:
        try:
            return Walker(source)
        except OutsideSubset as outside:
            from tfless.formats.keras.hdf5.library import LibraryContents

            return LibraryContents(source, feature=str(outside))
    except Error as error:
        raise error.about(path=source.name) from None

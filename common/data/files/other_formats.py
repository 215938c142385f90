"""Scientific formats that Lockstep does not read, and how to convert each."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class OtherFormat:
    """A format, told by its suffix or by the bytes at some place."""

    name: str
    suffixes: Collection[str]
    signature: bytes
    place: int
    remedy: str

    @property
    def explained(self) -> str:
        """Words that follow a file's name."""
        return f"is {self.name}, which Lockstep does not read ({self.remedy})"


AS_NPZ = "and save the arrays x and y with numpy.savez"
OTHER_FORMATS = (
    OtherFormat(
        "a DICOM file", (".dcm", ".dicom", ".ima"), b"DICM", 128,
        "read it with pydicom, and save its pixel_array as a 16-bit TIFF or PNG",
    ),
    OtherFormat(
        "a NIfTI volume", (".nii",), b"n+1\0", 344,
        "read it with nibabel, and save the slices that matter as TIFFs",
    ),
    OtherFormat(
        "a MATLAB file", (".mat",), b"MATLAB ", 0, f"read it with scipy.io.loadmat, {AS_NPZ}"
    ),
    OtherFormat(
        "an EDF or BDF recording", (".edf", ".bdf"), b"\xffBIOSEMI", 0,
        "read it with mne.io.read_raw, and save its to_data_frame() as a CSV",
    ),
    OtherFormat(
        "an HDF5 file", (".h5", ".hdf5", ".hdf", ".nc"), b"\x89HDF", 0,
        f"read it with h5py, {AS_NPZ}, or its pictures as TIFFs",
    ),
)  # fmt: skip


def format_of_suffix(suffix: str) -> OtherFormat | None:
    """Return the format that files with this suffix have, if it is one of these."""
    return next((kind for kind in OTHER_FORMATS if suffix in kind.suffixes), None)


def format_of_content(content: bytes) -> OtherFormat | None:
    """Return the format of a file that begins with these bytes, if it is one of these."""
    fitting = (kind for kind in OTHER_FORMATS if content.startswith(kind.signature, kind.place))
    return next(fitting, None)

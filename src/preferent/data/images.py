"""Image files: validation, loading, and copies beside an output file.

A validated image is a content part with an absolute `path` and the `sha256` of its bytes. The digest is its
identity, so fingerprints and splits do not depend on where the file is. Pillow is imported on first use.
"""

import base64
import io
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from preferent.common.atomic_io import write_atomically
from preferent.data import media
from preferent.data.errors import RowError
from preferent.data.records import Text
from preferent.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 2**28
# Pillow decodes these itself. For other formats it may start a subprocess.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_PREVIEW_SIDE, _MAX_PREVIEW_COUNT = 256, 4


class ImageFile(NamedTuple):
    path: str
    digest: str
    size: tuple[int, int]  # (width, height), in EXIF orientation
    suffix: str

    def to_part(self) -> media.ContentPart:
        return {"type": "image", "path": self.path, media.DIGEST_KEY: self.digest}

    def load(self) -> Image:
        """Raise if the file is no longer the one that was validated."""
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise DataError(f"The image {self.path} cannot be read ({error.strerror}). Restore it.") from None
        if sha256(content).hexdigest() != self.digest:
            raise DataError(f"The image {self.path} changed while the command was running. Restore it.")
        with open_image(io.BytesIO(content), self.path) as image:
            return convert_to_rgb(image)


_files_by_digest: dict[str, ImageFile] = {}


def find_image(digest: str) -> ImageFile | None:
    """Return the image with this digest, if this process has validated one."""
    return _files_by_digest.get(digest)


def get_part_image(part: media.ContentPart) -> ImageFile:
    """Return the image of a part with a `path`, which is validated unless a reader has done so."""
    return find_image(part.get(media.DIGEST_KEY, "")) or register_file(Path(part["path"]))


def register_file(path: Path) -> ImageFile:
    """Decode the whole file, so that a truncated one is found before any long work."""
    try:
        status = path.stat()
        if status.st_size > MAX_FILE_BYTES:
            raise RowError(f"the image {path} has more than {MAX_FILE_BYTES:,} bytes. Downscale it.")
        image = _inspect_file(path.resolve(), status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise RowError(f"the image {path} cannot be read ({error.strerror}). Fix the path.") from None
    _files_by_digest[image.digest] = image
    return image


def register_bytes(content: bytes) -> ImageFile:
    """Validate an embedded image, and write it to a temporary file that lasts as long as the process."""
    image = find_image(digest := sha256(content).hexdigest())
    if image is None or not is_extracted(image.path):
        size, suffix = _inspect_content(content, "in this row's bytes")
        path = Path(_get_temporary_directory().name, digest + suffix)
        # Forked ranks share the directory, so a file must never be visible half written.
        (partial_path := path.with_suffix(f".{os.getpid()}")).write_bytes(content)
        partial_path.replace(path)
        _files_by_digest[digest] = image = ImageFile(str(path), digest, size, suffix)
    return image


def register_pil_image(image: Image) -> ImageFile:
    buffer = io.BytesIO()
    with _translate_image_errors("in this row"):
        _validate_pixel_count(image)
        convert_to_rgb(image).save(buffer, "PNG", compress_level=1)
    return register_bytes(buffer.getvalue())


def is_extracted(path: str | Path) -> bool:
    """Whether `path` is the temporary file of an embedded image."""
    return Path(path).parent == Path(_get_temporary_directory().name)


def delete_extracted(image: ImageFile) -> None:
    Path(image.path).unlink()
    del _files_by_digest[image.digest]


@contextmanager
def open_image(file: Path | io.BytesIO, name: str) -> Iterator[Image]:
    """Open `file` without decoding it. Errors in the block become a `RowError` that contains `name`."""
    from PIL import Image

    with _translate_image_errors(name), Image.open(file, formats=_FORMATS) as image:
        _validate_pixel_count(image)
        yield image


def convert_to_rgb(image: Image) -> Image:
    """Return 8-bit RGB on a white background, in EXIF orientation."""
    import numpy as np
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grayscale.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_prompt_images(prompt: Text) -> list[Image]:
    return [get_part_image(part).load() for part in media.list_image_parts(prompt)]


def make_previews(prompt: Text) -> list[str]:
    """Return JPEG thumbnails of the prompt's first images, as data URLs."""
    parts = media.list_image_parts(prompt)[:_MAX_PREVIEW_COUNT]
    return [make_data_url(get_part_image(part), _PREVIEW_SIDE, "JPEG") for part in parts]


@lru_cache(maxsize=32)
def make_data_url(image: ImageFile, max_side: int, image_format: str) -> str:
    """Encode the pixels alone, without metadata such as a photo's location."""
    pixels, buffer = image.load(), io.BytesIO()
    pixels.thumbnail((max_side, max_side))
    pixels.info.clear()
    pixels.save(buffer, image_format, quality=90)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def export_images(value: Any, output_path: Path) -> Any:
    """Copy a row for the file `output_path`, with the paths of its validated images relative to that file.

    Images outside its directory are copied into `OUTPUT_PATH.images`, so the directory is self-contained.
    """

    def export_part(part: media.ContentPart) -> media.ContentPart:
        if media.DIGEST_KEY not in part:
            return part
        path = Path(part["path"])
        if is_extracted(path) or not path.is_relative_to(output_path.parent.resolve()):
            path = copy_image(get_part_image(part), Path(f"{output_path}.images"))
        return {"type": "image", "path": media.get_relative_path(path, output_path.parent)}

    return media.map_file_parts(value, export_part)


def copy_image(image: ImageFile, directory: Path) -> Path:
    """Link or copy `image` into `directory`, under a name that its content determines."""
    copy_path = directory / (image.digest[:32] + image.suffix)
    if not copy_path.exists():
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(image.path, copy_path)
        except OSError:  # Another file system, or one without hard links.
            with write_atomically(copy_path) as temporary_path:
                shutil.copyfile(image.path, temporary_path)
    return copy_path


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="preferent-images-")


@lru_cache(maxsize=2**16)
def _inspect_file(path: Path, modification_time: int, byte_count: int) -> ImageFile:
    """`modification_time` and `byte_count` are only part of the cache key."""
    content = path.read_bytes()
    return ImageFile(str(path), sha256(content).hexdigest(), *_inspect_content(content, str(path)))


def _inspect_content(content: bytes, name: str) -> tuple[tuple[int, int], str]:
    """Return the image's size in EXIF orientation, and the file suffix of its format."""
    from PIL import ExifTags

    with open_image(io.BytesIO(content), name) as image:
        size = image.size
        image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
        image.load()
        # Pillow transposes a TIFF itself, and then removes its orientation.
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{str(image.format).lower()}"
    return (size[1], size[0]) if is_transposed else size, suffix


def _validate_pixel_count(image: Image) -> None:
    from PIL import Image

    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _translate_image_errors(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.DecompressionBombError:
        raise RowError(f"the image {name} has more than {MAX_PIXELS:,} pixels. Downscale it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"its format is none of {', '.join(_FORMATS)}" if is_unknown else error
        raise RowError(f"the image {name} cannot be read ({cause}). Fix it, or remove its row.") from None

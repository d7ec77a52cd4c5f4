"""Pictures that the tests draw."""

import base64
import struct
import zlib


def disc(colour, size=8):
    """A PNG file of a disc on white."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def pixel(x, y):
        return bytes(colour if (x - size / 2) ** 2 + (y - size / 2) ** 2 < (size / 2.5) ** 2 else (255, 255, 255))

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(size)) for y in range(size))
    header = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def looking_at(*urls, question="What is it?"):
    return [{"role": "user", "content": [*map(image, urls), {"type": "text", "text": question}]}]


RED, BLUE = data_url(disc((224, 0, 0))), data_url(disc((0, 0, 224)))

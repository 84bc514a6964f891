"""Guesses the tokens of an image, a sound or a video. The scheduler learns how far off a model is."""

import binascii
import math
from typing import NamedTuple

IMAGE_TOKENS = 768
VIDEO_TOKENS = 4096
AUDIO_TOKENS_PER_S = 25
_UNSEEN_AUDIO_S = 30  # behind a URL
_LONGEST_AUDIO_S = 4 * 3600  # whatever a header says
_USUAL_BYTES_PER_S = 16_000  # 128 kbit/s, for a format whose header is not read
_HEAD_BYTES = 3072
_MP3_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LOW_RATE_MP3_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)

# The fields of a content part that hold media, with its tokens. None is for audio, which has a length.
MEDIA_FIELDS = {
    **dict.fromkeys(("image_url", "image_embeds", "file_data"), IMAGE_TOKENS),
    **dict.fromkeys(("video_url", "video_embeds"), VIDEO_TOKENS),
    **dict.fromkeys(("audio_url", "input_audio")),
    "audio_embeds": _UNSEEN_AUDIO_S * AUDIO_TOKENS_PER_S,
}


class Media(NamedTuple):
    """One image, sound or video in a prompt."""

    content: bytes  # its URL or its base64 data, which tells it from any other
    tokens: int


def media_of(field: str, given: object) -> Media:
    """`given` is a URL, base64 data, or an object that holds either."""
    if isinstance(given, dict):
        given = given.get("url") or given.get("data") or repr(sorted(given.items()))
    content = str(given).encode()
    if content.startswith(b"data:"):
        content = content.partition(b",")[2]
    if tokens := MEDIA_FIELDS[field]:
        return Media(content, tokens)
    if b"://" in content[:16]:
        return Media(content, _UNSEEN_AUDIO_S * AUDIO_TOKENS_PER_S)
    try:
        head = binascii.a2b_base64(content[: _HEAD_BYTES * 4 // 3])
    except binascii.Error:  # the engine refuses it in its own words
        head = b""
    return Media(content, audio_tokens(head, len(content) * 3 // 4))


def audio_tokens(head: bytes, size_bytes: int) -> int:
    """`head` is the start of the file, or all of it."""
    seconds = _stated_seconds(head[:_HEAD_BYTES], size_bytes) or size_bytes / _USUAL_BYTES_PER_S
    return math.ceil(min(seconds, _LONGEST_AUDIO_S) * AUDIO_TOKENS_PER_S)


def _stated_seconds(head: bytes, size_bytes: int) -> float:
    """The length of a WAV, FLAC or MP3 file, or zero if its header does not tell it."""
    if head.startswith(b"RIFF") and (at := head.find(b"fmt ")) > 0:
        bytes_per_s = int.from_bytes(head[at + 16 : at + 20], "little")
        return bytes_per_s and size_bytes / bytes_per_s
    if head.startswith(b"fLaC"):
        packed = int.from_bytes(head[18:26])  # 20 bits of sample rate come first, and 36 of samples last
        return packed >> 44 and packed % 2**36 / (packed >> 44)
    if head.startswith(b"ID3"):  # a tag, whose size is written with seven bits to the byte
        head = head[10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))) :]
    if len(head) > 2 and head[0] == 0xFF and head[1] & 0xE6 == 0xE2:
        kbits = (_MP3_KBITS if head[1] & 0x08 else _LOW_RATE_MP3_KBITS)[head[2] >> 4]
        return kbits and size_bytes / (kbits * 125)
    return 0

"""Audio is read whole and by its content, whatever its container, name or header says."""

import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nunatak.audio.decoder import AudioDecoder
from nunatak.audio.io import AudioError, audio_info, holds_audio, read_audio, read_channels
from nunatak.audio.windows import Windowing, array_sound, audio_files, file_sound

RATE = 16000
VIDEO = ["-f", "lavfi", "-i", "color=size=16x16:rate=2:duration=7"]
WHOLE = Windowing(RATE, 60, 50)


def sweep(seconds):
    """A rising tone, so that no stretch is like another."""
    time = np.arange(round(seconds * RATE)) / RATE
    return (0.5 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


@pytest.fixture
def make(tmp_path, need):
    """make(name, *flags) encodes a sweep with the ffmpeg program, which is not what reads it."""
    need(shutil.which("ffmpeg"), "ffmpeg is not installed")

    def encode(name, *flags, seconds=2, before=(), piped=False):
        source, path = tmp_path / ".source.wav", tmp_path / name
        soundfile.write(source, sweep(seconds), RATE)
        command = ["ffmpeg", "-v", "error", "-y", *before, "-i", source, *flags]
        output = subprocess.check_output([*command, "-" if piped else path])
        if piped:
            path.write_bytes(output)
        return path

    return encode


def seconds_of(path):
    info = audio_info(path)
    assert read_channels(path)[0].shape == (info.channels, info.samples)
    return info.samples / info.sample_rate


def error_from_sweep(samples, seconds=2):
    """The root mean square, which a shift of one sample raises above 0.03."""
    wanted = sweep(seconds)[1000:-1000]
    return np.std(samples[1000:][: len(wanted)] - wanted)


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", subtype) for subtype in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
    + [("WAV", "PCM_16"), ("WAV", "ALAW"), ("WAVEX", "PCM_24"), ("RF64", "PCM_16")]
    + [("NIST", "PCM_16"), ("NIST", "ULAW"), ("AIFF", "PCM_S8"), ("AU", "PCM_16")]
    + [("W64", "PCM_16"), ("CAF", "PCM_16"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24")],
)
def test_samples_are_those_of_libsndfile_under_any_name(tmp_path, format, subtype):
    path = tmp_path / os.fsdecode(b"latin-\xe9 %d")
    channels = np.outer(sweep(0.5), np.linspace(0.1, 1, 8))
    soundfile.write(os.fsencode(path), channels, RATE, subtype, format=format)
    wanted = soundfile.read(os.fsencode(path), dtype="float32")[0].T
    assert holds_audio(path) and seconds_of(path) == 0.5
    assert np.array_equal(read_channels(path)[0], wanted)


@pytest.mark.parametrize("kind", ["mp3", "m4a", "ogg", "opus", "webm"])
def test_the_encoders_delay_is_trimmed_under_a_wrong_suffix(make, tmp_path, kind):
    path = make(f"a.{kind}", "-ar", "48000").rename(tmp_path / "a.wav")
    assert error_from_sweep(read_audio(path, RATE)) < 0.03
    assert 0 <= seconds_of(path) - 2 <= (1024 / RATE if kind == "m4a" else 0)


@pytest.mark.parametrize("format", ["mp3", "wav", "flac", "webm", "adts", "au"])
def test_a_file_written_to_a_pipe_is_read_to_its_end(make, format):
    flags = ["-q:a", "2", "-af", "volume=enable='gt(t,1)':volume=0"] if format == "mp3" else []
    assert 8 <= seconds_of(make("a", *flags, "-f", format, seconds=8, piped=True)) < 8.15


@pytest.mark.parametrize("stated", [0, 2000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_header_with_a_wrong_length(tmp_path, stated):
    soundfile.write(path := tmp_path / "a.wav", sweep(5), RATE)
    data = path.read_bytes()
    path.write_bytes(data[:40] + struct.pack("<I", stated) + data[44:])
    assert seconds_of(path) == 5 and error_from_sweep(read_audio(path, RATE), 5) < 1e-4


def test_an_rf64_file_written_to_a_pipe(make):
    assert seconds_of(make("a.wav", "-rf64", "always", "-f", "wav", piped=True)) == 2


def test_an_aiff_header_with_too_short_a_length_is_reported(make):
    data = (path := make("a.aiff")).read_bytes()
    size_at = data.index(b"SSND") + 4
    path.write_bytes(data[:size_at] + struct.pack(">I", 2008) + data[size_at + 4 :])
    with pytest.raises(AudioError, match="too short a length"):
        audio_info(path)


def tag_with_picture(size=300_000):
    length = bytes(size >> shift & 127 for shift in (21, 14, 7, 0))
    frame = b"APIC" + struct.pack(">IH", size - 10, 0) + np.random.default_rng(0).bytes(size - 10)
    return b"ID3\3\0\0" + length + frame


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "aac"])
def test_a_tag_before_the_audio_is_passed_over(make, kind):
    wanted = read_audio(path := make(f"a.{kind}"), RATE)
    path.write_bytes(tag_with_picture() + path.read_bytes())
    assert np.array_equal(read_audio(path, RATE), wanted)


@pytest.mark.parametrize(
    ("kind", "trailer"),
    [("mp3", b""), ("mp3", b"TAG" + bytes(125)), ("aac", b"")],
    ids=["mp3", "mp3 with ID3v1", "aac"],
)
def test_pictures_between_joined_files_are_passed_over(make, kind, trailer):
    path = make(f"a.{kind}", *(["-id3v2_version", "0"] if kind == "mp3" else []))
    path.write_bytes((tag_with_picture() + path.read_bytes() + trailer) * 3)
    assert seconds_of(path) == pytest.approx(6.1, abs=0.25)


def test_tags_behind_the_samples_are_not_audio(make):
    wav, mp3, aac, flac = (make(f"a.{kind}") for kind in ("wav", "mp3", "aac", "flac"))
    lengths = [seconds_of(path) for path in (wav, mp3, aac, flac)]
    wav.write_bytes(wav.read_bytes() + b"LIST" + struct.pack("<I", 4000) + b"x" * 4000)
    for path in (mp3, aac, flac):
        path.write_bytes(path.read_bytes() + b"TAG" + b"title".ljust(125, b"\0"))
    assert [seconds_of(path) for path in (wav, mp3, aac, flac)] == lengths


@pytest.mark.parametrize("kind", ["mp3", "aac", "ts", "ogg", "opus", "flac", "wav"])
def test_joined_files_are_read_to_their_end(make, kind):
    path = make(f"a.{kind}", seconds=4)
    path.write_bytes(path.read_bytes() * 3)
    assert 12 <= seconds_of(path) < 12.4
    whole, rate = read_channels(path)
    assert np.allclose(read_channels(path, 9, 1)[0], whole[:, 9 * rate : 10 * rate], atol=0.01)


@pytest.mark.parametrize("kind", ["mp3", "aac", "ts"])
def test_rate_and_channels_may_change_midway(make, kind):
    path, other = make(f"a.{kind}"), make(f"b.{kind}", "-ar", "44100", "-ac", "2")
    path.write_bytes(path.read_bytes() + other.read_bytes())
    assert 4 <= seconds_of(path) < 4.3
    pitch = np.abs(np.fft.rfft(read_audio(path, RATE, 3, 0.25), RATE)).argmax()
    assert pitch == pytest.approx(200 + 120 * 1.05, abs=20)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "audio-only.mka"])
def test_times_count_from_the_start_of_the_container(make, name):
    video = VIDEO if name.startswith("a.") else []
    path = make(name, before=[*video, "-itsoffset", "5"])
    begins = np.argmax(np.abs(read_audio(path, RATE)) > 0.1) / RATE
    assert begins == pytest.approx(5, abs=0.02) and seconds_of(path) == pytest.approx(7, abs=0.1)
    assert not read_audio(path, RATE, 3, 1).any() and read_audio(path, RATE, 6, 0.5).std() > 0.3


def test_a_gap_in_the_audio_keeps_later_times(make):
    path = make("a.mkv", "-af", "asetpts='PTS+gte(T,1)*3/TB'", "-c:a", "pcm_s16le")
    assert seconds_of(path) == pytest.approx(5, abs=0.002)
    assert not read_audio(path, RATE, 2, 1).any()


def test_cover_art_and_other_tracks(make, caplog):
    cover = ["-f", "lavfi", "-i", "color=size=16x16:duration=0.04"]
    path = make("a.mp3", "-map", "0", "-map", "1", "-c:v", "png", before=cover)
    assert error_from_sweep(read_audio(path, RATE)) < 0.03
    silence = ["-f", "lavfi", "-i", "anullsrc=duration=2"]
    flags = ["-map", "0", "-map", "1", "-disposition:0", "0", "-disposition:1", "default"]
    path = make("a.mkv", *flags, "-c:a", "flac", before=silence)
    assert seconds_of(path) == 2 and error_from_sweep(read_audio(path, RATE)) < 1e-4
    assert "a.mkv has 2 audio tracks" in caplog.text


def test_times_do_not_drift_in_a_bare_stream(make):
    """At this rate a frame of AC-3 lasts no whole number of FFmpeg's ticks."""
    path = make("a.ac3", "-ar", "44100", seconds=20)
    segment, whole = read_channels(path, 18, 1)[0], read_channels(path)[0]
    assert np.abs(segment - whole[:, 18 * 44100 : 19 * 44100]).max() < 0.01


def test_a_broken_recording_is_reported_whatever_its_name(make, tmp_path):
    data = make("a.m4a").read_bytes()
    aiff = make("a.aiff", "-f", "aiff", piped=True).read_bytes()
    for broken, cause in [(data[:5000], "cut short"), (data * 2, "joined"), (aiff, "too short")]:
        (path := tmp_path / "voice memo").write_bytes(broken)
        assert holds_audio(path)
        with pytest.raises(AudioError, match=cause):
            read_channels(path)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a", "ogg", "opus", "mka", "aac", "ts"])
def test_a_segment_is_exact_and_is_not_decoded_from_the_start(make, kind, monkeypatch):
    flags = ["-aac_pns", "0"] if kind in ("m4a", "aac") else []  # that noise is drawn at random
    path = make(f"a.{kind}", *flags, seconds=40)
    if kind in ("wav", "flac", "mp3", "m4a", "ogg", "opus"):  # these need no first pass
        whole, rate = read_channels(shutil.copy(path, path.with_stem("copy")))
    else:
        whole, rate = read_channels(path)
    decoded, frames = [], AudioDecoder._frames

    def counted(decoder):
        for frame in frames(decoder):
            decoded.append(frame.samples)
            yield frame

    monkeypatch.setattr(AudioDecoder, "_frames", counted)
    for first in np.random.default_rng(0).integers(25 * rate, 39 * rate, 6).tolist():
        decoded.clear()
        segment = read_channels(path, first / rate, 1)[0]
        assert np.abs(segment - whole[:, first : first + rate]).max() < 1e-3
        assert kind == "ts" or sum(decoded) < 13 * rate


def test_a_forked_worker_does_not_move_its_parents_place_in_a_file(make):
    path = make("a.flac", seconds=30)
    read_audio(path, RATE, 1, 1)
    if (child := os.fork()) == 0:
        os._exit(len(read_audio(path, RATE, 2, 25)) != 25 * RATE)
    assert os.waitpid(child, 0)[1] == 0
    assert np.abs(read_audio(path, RATE, 2, 25) - sweep(27)[2 * RATE :]).max() < 1e-4


@pytest.mark.parametrize(
    "kind", ["wav", "flac", "mp3", "m4a", "mov", "ogg", "opus", "webm", "aiff", "au", "w64", "avi"]
)
def test_a_file_that_is_cut_short_is_reported(make, kind):
    path = make(f"a.{kind}", *(["-movflags", "faststart"] if kind == "m4a" else []), seconds=8)
    data = path.read_bytes()
    for share in (0.6, 0.95):
        path.write_bytes(data[: int(share * len(data))])
        for read in (audio_info, read_channels):
            with pytest.raises(AudioError, match=f"{path}: .*(cut short|unreadable)"):
                read(path)


def test_damage_within_a_flac_file_is_reported(make):
    data = bytearray((path := make("a.flac", seconds=8)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 20] = bytes(20)
    path.write_bytes(data)
    with pytest.raises(AudioError, match="damaged"):
        read_channels(path)


def test_mangled_files_give_audio_or_a_message(make, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "mangled", 0
    for kind in ("wav", "flac", "mp3", "m4a", "ogg", "webm"):
        data = np.frombuffer(make(f"a.{kind}", seconds=0.5).read_bytes(), np.uint8)
        for _ in range(25):
            mangled = data[: rng.choice([len(data), rng.integers(1, 200)])].copy()
            mangled[rng.integers(min(len(mangled), 120), size=2)] = rng.integers(256, size=2)
            path.write_bytes(mangled.tobytes())
            try:
                assert audio_info(path).samples > 0 and read_channels(path)[0].size
            except AudioError:
                refused += 1
    assert 30 < refused < 150


def test_names_and_playlists_open_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", sweep(1), RATE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        host = f"127.0.0.1:{server.getsockname()[1]}"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for name, text in [
            ("a.ffconcat", "ffconcat version 1.0\nfile other.wav\n"),
            ("a.m3u8", playlist.format("other.wav")),
            ("b.m3u8", playlist.format(f"http://{host}/a.wav")),
        ]:
            (tmp_path / name).write_text(text)
            assert not holds_audio(tmp_path / name)
        for name in ("concat:other.wav|other.wav", "file:other.wav", f"http:{host}"):
            soundfile.write(name, sweep(0.25), RATE, format="FLAC")
            assert seconds_of(Path(name)) == 0.25
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_folder_gives_every_recording_and_names_the_rest(make, tmp_path, caplog):
    wanted = [make("film.avi", before=VIDEO), make("call.3gp", "-c:a", "aac"), make("a.wma")]
    wanted.append(make("a.mp3").rename(tmp_path / "no suffix"))
    wanted.append(make("a.flac").rename(tmp_path / "named.txt"))
    make("cover.png", "-frames:v", "1", "-map", "0", before=VIDEO)
    os.mkfifo(tmp_path / "pipe")
    words = "".join(f"utterance {number} SAYS ÉTÉ 你好\n" for number in range(400))
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"):
        for length in (0, 5, 60, 300, 2000, 9000):
            (tmp_path / f"text {encoding} {length}").write_text(words[:length], encoding)
    with caplog.at_level("INFO"):
        assert audio_files(str(tmp_path)) == sorted(map(str, wanted))
    assert "32 in all" in caplog.text and "cover.png" in caplog.text


@pytest.mark.parametrize(
    ("gains", "wanted"),
    [((1, -1), 1), ((-0.6, 1), 1), ((1, -0.5, -0.5), 1), ((1, 0), 0.5), ((1, 0.5), 0.75)],
)
def test_channels_are_averaged_unless_they_cancel(tmp_path, gains, wanted):
    channels = np.outer(sweep(1), gains)
    soundfile.write(path := tmp_path / "a.wav", channels, RATE, "FLOAT")
    with file_sound(str(path)) as sound:
        [of_file], [of_array] = sound.windows(WHOLE), array_sound(channels, RATE).windows(WHOLE)
    for samples in (read_audio(path, RATE), of_file.samples, of_array.samples):
        assert np.allclose(samples, wanted * sweep(1), atol=1e-6)


def test_the_reported_files(real_inputs):
    folder = real_inputs / "audio"
    lengths = {"no-length-header.mp3": 8.1, "joined.mp3": 5.8, "starts-at-5s.mkv": 6.9}
    found = list(map(Path, audio_files(str(folder))))
    assert found == sorted(folder.iterdir())
    for path in found:
        assert seconds_of(path) == pytest.approx(lengths.get(path.name, 1.9), abs=0.09)
    plain = read_audio(folder / "plain.wav", RATE)
    assert np.abs(read_audio(folder / "opposite-phase.wav", RATE)) == pytest.approx(np.abs(plain))
    late = read_audio(folder / "starts-at-5s.mkv", RATE)
    assert np.correlate(late[79_000:], plain[:20_000]).argmax() == pytest.approx(1000, abs=160)


def test_stored_features_need_no_decoder():
    code = "import sys, nunatak.data.cuts, nunatak.audio.windows; sys.exit('av' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

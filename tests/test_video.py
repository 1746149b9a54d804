"""Videos and animations, on generated clips. The network is nearest-neighbor upsampling, so pixels are predictable."""

import errno
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from support import LQ_DIRECTORY, SODASR, STARTER, run_command, save_nearest_neighbor_network

import sodasr_plugin
from sodasr_plugin.degradation.video_codec import compress_as_video, get_accurate_interpolation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media import video_writer
from sodasr_plugin.media.video_reader import measure_keyframe_qp, read_video_info, to_fraction

TIME_BASE = Fraction(1, 24000)


@pytest.fixture
def upscale(tmp_path):
    checkpoint = save_nearest_neighbor_network(tmp_path / "nearest.pth")
    return lambda *args, **keywords: sodasr_plugin.upscale(checkpoint, *args, precision="fp32", **keywords)


def make_frames(count, height=32, width=48):
    """Each frame's gray level is 20 + 5 * its index."""
    return [np.full((height, width, 3), 20 + 5 * (index % 40), np.uint8) for index in range(count)]


def write_video(path, frames, timestamps=None, codec="libx264", audio=None, subtitles=False, options=None, **fields):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, Fraction(24000, 1001), options=options or {"crf": "8"})
        context, matrix = stream.codec_context, fields.pop("matrix", None)
        context.height, context.width = frames[0].shape[:2]
        if timestamps:
            context.time_base = stream.time_base = TIME_BASE
        if rotation := fields.pop("rotation", 0):
            stream.set_display_rotation(rotation)
        for name, value in fields.items():
            setattr(context, name, value)
        audio_stream = audio and container.add_stream(audio, 48000, layout="mono")
        if audio_stream:
            audio_stream.metadata["language"] = "fra"
        if subtitles:
            path.with_suffix(".srt").write_text("1\n00:00:00,100 --> 00:00:00,300\nBonjour\n")
            subtitle_file = av.open(path.with_suffix(".srt"))
            subtitle_stream = container.add_stream_from_template(subtitle_file.streams[0])
            subtitle_stream.metadata["language"] = "deu"
            chapter = {"id": 1, "start": 0, "end": 300, "time_base": Fraction(1, 1000), "metadata": {"title": "One"}}
            container.set_chapters([chapter])
            container.metadata["title"] = "Holiday"
            (packet := next(subtitle_file.demux())).stream = subtitle_stream
            container.mux(packet)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.itemsize == 1 else "rgb48le").reformat(
                format=context.pix_fmt,
                dst_colorspace=matrix,
                dst_color_range="JPEG" if fields.get("color_range") == 2 else "MPEG",
                interpolation=get_accurate_interpolation(),
            )
            frame.pts = timestamps[index] if timestamps else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            tone = (8000 * np.sin(np.arange(2002 * len(frames)) / 9)).astype(np.int16)[None]
            frame = av.AudioFrame.from_ndarray(tone, "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
            container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def decode_video(path):
    """Return each frame's time, and its stored planes' means."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    sample_type = np.uint8 if frames[0].format.components[0].bits == 8 else np.uint16
    means = [
        [
            np.frombuffer(bytes(plane), sample_type).reshape(plane.height, -1)[:, : plane.width].mean()
            for plane in frame.planes
        ]
        for frame in frames
    ]
    return [frame.time for frame in frames], np.array(means)


def read_packets(path, stream_type):
    with av.open(path) as container:
        stream = getattr(container.streams, stream_type)[0]
        return stream.language, [
            (p.pts * to_fraction(p.time_base), bytes(p)) for p in container.demux(stream) if p.size
        ]


def read_codec_fields(path, *names):
    with av.open(path) as container:
        return tuple(getattr(container.streams.video[0].codec_context, name) for name in names)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov", ".ts"])
def test_variable_frame_rate_start_offset_and_audio_are_kept(tmp_path, upscale, monkeypatch, suffix):
    monkeypatch.setattr(video_writer, "SEGMENT_FRAME_COUNT", 4)
    timestamps = (6000 + np.cumsum([1001, 1001, 3003, 500, 1001] * 2)).tolist()
    source = write_video(tmp_path / f"clip{suffix}", make_frames(10), timestamps, audio="aac")
    (output,) = upscale(source, "out").outputs.values()
    assert output.name == source.name and read_codec_fields(output, "width", "height") == (96, 64)
    (expected_times, expected_means), (times, means) = decode_video(source), decode_video(output)
    assert times == pytest.approx(expected_times, abs=1e-6)
    assert np.abs(means - expected_means).max() < 1.5
    assert read_packets(output, "audio") == read_packets(source, "audio")


def test_subtitles_chapters_and_title_are_copied(tmp_path, upscale):
    source = write_video(tmp_path / "clip.mkv", make_frames(10), audio="aac", subtitles=True)
    (output,) = upscale(source, "out").outputs.values()
    assert (
        read_packets(output, "subtitles")
        == read_packets(source, "subtitles")
        == ("deu", [(Fraction(1, 10), b"Bonjour")])
    )
    with av.open(output) as container:
        assert container.chapters()[0]["metadata"]["title"] == "One" and container.metadata["title"] == "Holiday"
    with av.open(upscale(source, "bare.mkv", strip_metadata=True).out) as container:
        assert "title" not in container.metadata


def test_rejected_streams_are_transcoded_or_reported_before_inference(tmp_path, upscale, capsys):
    source = write_video(tmp_path / "clip.mkv", make_frames(10), audio="aac", subtitles=True)
    upscale(source, "out.webm", progress=True)
    before_inference = capsys.readouterr().err.partition("Upscaling")[0]
    assert "(aac) is transcoded" in before_inference and "subtitle stream 2" in before_inference
    with av.open("out.webm") as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) == pytest.approx(20020, abs=2500)
    assert len(decode_video("out.webm")[0]) == 10


def test_container_that_cannot_hold_the_result_becomes_matroska(tmp_path, upscale):
    source = write_video(tmp_path / "old.avi", make_frames(6), codec="mpeg4", audio="pcm_s16le", options={"bf": "2"})
    (output,) = upscale(source, "out").outputs.values()
    assert output.name == "old.mkv" and np.diff(decode_video(output)[0]) == pytest.approx([1001 / 24000] * 5, abs=2e-3)


@pytest.mark.parametrize(
    ("fields", "expected_tags"),
    [
        ({"matrix": "ITU709", "colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}, (1, 1, 1, 1)),
        ({"matrix": "ITU601", "colorspace": 5, "color_primaries": 5, "color_trc": 6, "color_range": 2}, (5, 5, 6, 2)),
        ({}, (6, 2, 2, 1)),
    ],
)
def test_color_values_and_tags_are_kept(tmp_path, upscale, fields, expected_tags):
    frames = [
        np.full((32, 48, 3), color, np.uint8) for color in ((0, 200, 0), (210, 40, 60), (30, 60, 190), (128,) * 3)
    ]
    source = write_video(tmp_path / "clip.mp4", frames, **fields)
    upscale(source, "out.mp4", quality=100)
    assert np.abs(decode_video("out.mp4")[1] - decode_video(source)[1]).mean() < 0.5
    assert read_codec_fields("out.mp4", "colorspace", "color_primaries", "color_trc", "color_range") == expected_tags


@pytest.mark.parametrize(("transfer", "name"), [(16, "out.mp4"), (18, "out.webm")])
def test_hdr_keeps_ten_bits_and_tags(tmp_path, upscale, transfer, name):
    frames = [np.full((64, 64, 3), 30000 + 2000 * index, np.uint16) for index in range(3)]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    source = write_video(tmp_path / "clip.mp4", frames, pix_fmt="yuv420p10le", **tags)
    upscale(source, name, quality=100)
    assert read_codec_fields(name, "pix_fmt", *tags) == ("yuv420p10le", *tags.values())
    assert np.abs(decode_video(name)[1] - decode_video(source)[1]).mean() < 2
    assert name.endswith("webm") or read_codec_fields(name, "codec_tag") == ("hvc1",)


def test_rotated_anamorphic_video_keeps_its_displayed_shape(tmp_path, upscale):
    frames = make_frames(3)
    for frame in frames:
        frame[:16, :16] = 230
    upscale(write_video(tmp_path / "clip.mp4", frames, rotation=90, sample_aspect_ratio=Fraction(4, 3)), "out.mp4")
    with av.open("out.mp4") as container:
        frame, aspect = next(container.decode(video=0)), container.streams.video[0].sample_aspect_ratio
        assert (frame.width, frame.height, frame.rotation, to_fraction(aspect)) == (64, 96, 0, Fraction(3, 4))
        assert frame.to_ndarray(format="gray")[-8:, :8].min() > 200  # The top left corner, turned counterclockwise.


def test_odd_output_size_is_rounded_and_reported(tmp_path, upscale):
    result = upscale(write_video(tmp_path / "clip.mp4", make_frames(2)), "out.mp4", width=75)
    assert read_codec_fields("out.mp4", "width", "height") == (74, 50) and "74x50" in result.notes[0]


def test_interlaced_video_is_deinterlaced(tmp_path, upscale):
    frames = [np.full((32, 96, 3), 30, np.uint8) for _ in range(5)]
    for index, frame in enumerate(frames):
        frame[0::2, 16 * index : 16 * index + 8] = frame[1::2, 16 * index + 8 : 16 * index + 16] = 220
    source = write_video(tmp_path / "clip.mp4", frames, options={"crf": "8", "x264-params": "tff=1"})
    upscale(source, "out.mp4")
    with av.open("out.mp4") as container:
        output = np.stack([frame.to_ndarray(format="gray")[::2] for frame in container.decode(video=0)]).astype(int)
    assert decode_video("out.mp4")[0] == pytest.approx(decode_video(source)[0])
    assert np.abs(np.diff(output[1:-1, 4:-4], axis=1)).mean() < 4  # It is 32 with combing.


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_interrupted_video_resumes_after_last_segment(tmp_path, upscale, monkeypatch, failure):
    monkeypatch.setattr(video_writer, "SEGMENT_FRAME_COUNT", 4)
    source, appended = write_video(tmp_path / "clip.mp4", make_frames(14)), []
    append_frame = video_writer.SegmentStore.append_frame

    def fail_on_tenth_frame(store, frame):
        appended.append(frame.pts)
        if len(appended) == 10:
            raise failure
        append_frame(store, frame)

    monkeypatch.setattr(video_writer.SegmentStore, "append_frame", fail_on_tenth_frame)
    with pytest.raises((KeyboardInterrupt, SodaError)):
        upscale(source, "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".sodasr"]
    upscale(source, "out")
    assert len(appended) == 10 + 6 and not list(tmp_path.glob("out/.sodasr/segments/*"))
    upscale(source, "uninterrupted")
    assert (tmp_path / "out/clip.mp4").read_bytes() == (tmp_path / "uninterrupted/clip.mp4").read_bytes()


def test_truncated_video_reports_decoded_duration(tmp_path, upscale):
    frames = list(np.random.default_rng(0).integers(0, 255, (40, 32, 48, 3), np.uint8))
    source = write_video(tmp_path / "clip.mkv", frames)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    (note,) = upscale(source, "out").notes
    assert "of the declared 1.67 s" in note and 10 < len(decode_video("out/clip.mkv")[0]) < 30


def test_cli_selects_time_range(tmp_path):
    source = write_video(tmp_path / "clip.mp4", make_frames(30), audio="aac")
    checkpoint = save_nearest_neighbor_network(tmp_path / "nearest.pth")
    run_command(
        [
            *SODASR,
            "upscale",
            checkpoint,
            source,
            "-o",
            "out",
            "--start",
            "0:00.5",
            "--duration",
            ".25",
            "--height",
            "48",
        ],
        tmp_path,
    )
    times, means = decode_video("out/clip.mp4")
    assert times[0] < 0.04 and np.abs(means - decode_video(source)[1][12:18]).max() < 1.5
    assert (
        read_codec_fields("out/clip.mp4", "width") == (72,) and read_packets("out/clip.mp4", "audio")[1][-1][0] < 0.25
    )
    with pytest.raises(SodaError, match="other settings"):
        sodasr_plugin.upscale(checkpoint, source, "out", height=48)
    with pytest.raises(SodaError, match="before --start"):
        sodasr_plugin.upscale(checkpoint, source, "late", start=5)


def test_playlist_with_video_suffix_is_rejected(tmp_path, upscale):
    write_video(tmp_path / "other.mp4", make_frames(2))
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(SodaError, match=r"list\.avi cannot be read"):
        upscale(tmp_path / "list.avi", "out")


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_animation_keeps_frames_durations_loop_and_transparency(tmp_path, upscale, suffix):
    frames = np.zeros((3, 16, 48, 4), np.uint8)
    for index in range(3):
        frames[index, :, 16 * index : 16 * index + 16] = (200, 60 * index, 0, 255)
    images, settings = list(map(Image.fromarray, frames)), {"disposal": 2} if suffix == ".gif" else {"lossless": True}
    images[0].save(f"a{suffix}", save_all=True, append_images=images[1:], duration=[50, 120, 80], loop=3, **settings)
    (output,) = upscale(f"a{suffix}", "out").outputs.values()
    with Image.open(output) as image:
        assert (output.suffix, image.size, image.info["loop"]) == (suffix, (96, 32), 3)
        decoded = [(np.array(frame.convert("RGBA")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
    assert [duration for _, duration in decoded] == [50, 120, 80]
    assert [pixels[16, 16::32, 3].tolist() for pixels, _ in decoded] == (255 * np.eye(3)).tolist()


def make_panning_frames(count=12):
    pixels = np.asarray(Image.open(LQ_DIRECTORY / "astronaut.png").convert("RGB"))
    return [np.roll(pixels, 2 * index, 1) for index in range(count)]


def test_estimated_qp_matches_the_encoder(tmp_path):
    for qp in (20, 32):
        path = write_video(
            tmp_path / f"{qp}.mp4", make_panning_frames(3), options={"qp": str(qp), "x264-params": "ipratio=1"}
        )
        assert measure_keyframe_qp(path, read_video_info(path)) == pytest.approx(qp, abs=2)
    images = torch.from_numpy(np.stack(make_panning_frames(2))).permute(0, 3, 1, 2)[..., :37, :45] / 255
    errors = [float((compress_as_video(images, qp) - images).abs().mean()) for qp in (10, 38)]
    assert errors[0] < 3 / 255 and errors[1] > 2 * errors[0]


def test_enhance_adapts_one_network_per_clip_in_a_tree_of_photos(tmp_path):
    (tmp_path / "tree/2026").mkdir(parents=True)
    clip = write_video(tmp_path / "tree/2026/clip.mp4", make_panning_frames(4), options={"crf": "30"})
    Image.open(LQ_DIRECTORY / "coffee.png").crop((0, 0, 32, 32)).save("tree/photo.png")
    result = sodasr_plugin.enhance("tree", "out", model="starter", iters=3)
    assert result.outputs[clip] == tmp_path / "out/2026/clip.mp4" and len(decode_video(result.outputs[clip])[0]) == 4
    assert "H.264 at QP" in next(group for group in result.groups if group.photos == [clip]).summary
    assert sodasr_plugin.enhance("tree", "out", model="starter", iters=3).written == 0
    assert sodasr_plugin.adapt(STARTER, clip, "adapted", iters=2).calibration.groups[0].plan.degradation.video_qp > 20

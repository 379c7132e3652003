"""TensorBoard's file of a trial in a bucket."""

from support import noisy, run
from support.buckets import command
from support.trackers import as_float32, board_points, board_texts, logged_points


def test_the_bucket_gets_the_whole_file_after_the_loss_of_a_machine(runtime, place, tmp_path):
    url, copy = place / "trial", tmp_path / "copy"
    run(runtime, url, noisy({"track": "tensorboard"}), until=8)
    place.lose_machine()
    run(runtime, url)
    command("copy", url, copy)
    assert board_points(copy) == as_float32(logged_points(url))
    assert board_texts(copy, "status")[-1] == "completed"
    assert "--tensorboard OUT" in command("metrics", url, "--track=tensorboard", code=2)

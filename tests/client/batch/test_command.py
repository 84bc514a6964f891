"""`dpctl batch` as users run it, on the sim engine."""

import codecs
import gzip
import json
import random
import signal

import pytest

from tests.support.processes import THIS_BIN, dpctl, error_line, running, sim_up, starting_up
from tests.support.waiting import wait_until

OWN = ["--model", "m", "--engine", "sim"]


@pytest.fixture(scope="module")
def up():
    with sim_up(
        "--replicas", 2, "--max-num-seqs", 16, "--max-model-len", 200, "--sim-speed", 4, "--api-key", "key"
    ) as up:
        yield up


def write(path, count, **body):
    rng = random.Random(0)
    bodies = ({"prompt": f"café {n % 700}", "max_tokens": rng.randint(1, 8), **body} for n in range(count))
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": "/v1/completions", "body": {"temperature": 0, **body}}
        for n, body in enumerate(bodies)
    ]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return rows


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def text(result):
    (choice,) = result["response"]["body"]["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def served(up):
    return sum(replica["served"] for replica in up.replicas())


@pytest.mark.slow
def test_bad_rows_become_error_rows_and_shift_nothing(up, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    rows = write(source, 1000)
    rows[16]["body"]["prompt"] = "word " * 300
    rows[30]["body"]["model"] = "absent"
    lines = [json.dumps(row) for row in rows]
    lines[20] = lines[20][:-9]
    source.write_text("\n" + "\n".join(lines))

    for _ in range(2):  # the second run has nothing to do, and gives the same verdict
        ran = up.dpctl("batch", source, "-o", output)
        assert ran.returncode == 3
        assert "997 answered, 3 failed" in ran.stderr
        assert error_line(ran).startswith(
            "3 of 1,000 rows failed; the first is line 18: this model's maximum"
        )
    results = read(output)
    assert [result["custom_id"] for result in results] == [None if n == 20 else f"r{n}" for n in range(1000)]
    failed = [(r["error"]["line"], r["response"]["status_code"]) for r in results if r["error"]]
    assert failed == [(18, 400), (22, 400), (32, 404)]
    for row, result in zip(rows, results, strict=True):
        if not result["error"]:
            assert result["response"]["body"]["usage"]["completion_tokens"] == row["body"]["max_tokens"]
    assert all(text(results[n]).split()[0] == text(results[n + 700]).split()[0] for n in range(31, 300))


@pytest.mark.slow
def test_a_file_saved_on_windows_gets_the_same_answers_from_replicas_of_its_own(up, tmp_path):
    lines = ['{"prompt": "Où est le café ?"}', '{"messages": [{"role": "user", "content": "海"}]}']
    (tmp_path / "clean").write_text("".join(f"{line}\n" for line in lines))
    (tmp_path / "saved").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(lines).encode())
    sampling = ["--temperature", 0, "--max-tokens", 5]
    assert (
        up.dpctl("batch", tmp_path / "clean", "-o", tmp_path / "a", *sampling, "--api-key", "key").returncode
        == 0
    )
    with running(
        THIS_BIN / "dpctl", "batch", tmp_path / "saved", "-o", tmp_path / "b", *sampling, *OWN
    ) as own:
        assert own.popen.wait() == 0
        assert not own.family()
        assert "The engine is sim" in own.output
    clean, saved = ([(r["custom_id"], text(r)) for r in read(tmp_path / name)] for name in "ab")
    assert clean == saved
    assert [len(answer.split()) for *_, answer in clean] == [5, 5]


def test_an_empty_input_gives_an_empty_output_and_loads_nothing(tmp_path):
    (tmp_path / "in").write_text("\n")
    assert dpctl("batch", tmp_path / "in", "-o", tmp_path / "out", "--model", "absent").returncode == 0
    assert (tmp_path / "out").read_text() == ""


def test_a_mistake_that_would_fail_every_row_writes_none(up, tmp_path):
    write(tmp_path / "in", 3, model="gpt-4o")
    ran = up.dpctl("batch", tmp_path / "in", "-o", tmp_path / "out")
    assert "ask for model 'gpt-4o', but the mesh serves 'm'" in error_line(ran)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_pipe_in_gives_a_pipe_out_and_no_file(up, tmp_path):
    words = ["batch", "-", "-o", "-", "--input-format", "csv", "--prompt-column", "question", "--n", 2]
    ran = dpctl(
        *words, "--scheduler", up.scheduler, "--api-key", "key", input="id;Question\n007;Why?\n", cwd=tmp_path
    )
    assert ran.returncode == 0
    (result,) = map(json.loads, ran.stdout.splitlines())
    assert (result["id"], result["question"], len(result["response"]["body"]["choices"])) == (
        "007",
        "Why?",
        2,
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_output_that_is_cut_short_during_the_run_is_a_failure_and_the_next_run_mends_it(up, tmp_path):
    source, partial = tmp_path / "in", tmp_path / "out.gz.partial"
    write(source, 400, max_tokens=60)
    command = ["batch", source, "-o", tmp_path / "out.gz", "--scheduler", up.scheduler, "--api-key", "key"]
    with running(THIS_BIN / "dpctl", *command) as run:
        wait_until(lambda: partial.exists() and partial.stat().st_size)
        run.popen.send_signal(signal.SIGSTOP)
        partial.write_bytes(partial.read_bytes()[:50])
        run.popen.send_signal(signal.SIGCONT)
        assert run.popen.wait() == 1
        run.expect("out.gz.partial was cut short by another program")
    assert dpctl(*command).returncode == 0
    lines = gzip.decompress((tmp_path / "out.gz").read_bytes()).splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == [f"r{n}" for n in range(400)]


def interrupted(command, output, lines, number):
    """Sends the signal once the output has that many lines. Returns the whole ones."""
    with running(THIS_BIN / "dpctl", *command) as run:
        wait_until(lambda: run.popen.poll() is not None or output.read_bytes().count(b"\n") >= lines)
        run.popen.send_signal(number)
        run.popen.wait()
        return output.read_bytes().split(b"\n")[:-1]


@pytest.mark.slow
def test_a_killed_batch_resumes_without_redoing_a_row_and_only_with_the_same_settings(up, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    write(source, 500, max_tokens=60)
    output.touch()
    command = ["batch", source, "-o", output, "--scheduler", up.scheduler, "--api-key", "key"]
    *kept, torn = interrupted(command, output, 200, signal.SIGKILL)
    output.write_bytes(b"\n".join([*kept, torn[:70]]))
    assert "another model or other flags" in error_line(dpctl(*command, "--temperature", 1))

    wait_until(lambda: not any(replica["running"] + replica["waiting"] for replica in up.replicas()))
    before = served(up)
    ran = dpctl(*command)
    assert ran.returncode == 0
    assert f"Resuming: {len(kept)} of 500" in ran.stderr
    assert [result["custom_id"] for result in read(output)] == [f"r{n}" for n in range(500)]
    assert set(kept) <= set(output.read_bytes().splitlines())
    wait_until(lambda: served(up) - before == 500 - len(kept))


@pytest.mark.slow
def test_kills_at_random_moments_leave_each_id_once_and_no_process(tmp_path):
    source, output, rng = tmp_path / "in", tmp_path / "out", random.Random(0)
    write(source, 2000)
    output.touch()
    command, kept = ["batch", source, "-o", output, *OWN, "--max-num-seqs"], []
    for lines in [*sorted(rng.sample(range(2000), 3)), 2000]:  # the last may land in the final sort
        now = interrupted([*command, rng.randint(16, 32)], output, lines, signal.SIGKILL)
        assert set(kept) <= set(now)
        kept = now
    assert dpctl(*command, 64).returncode == 0
    assert [result["custom_id"] for result in read(output)] == [f"r{n}" for n in range(2000)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.slow
def test_a_row_that_kills_engines_is_an_error_row_and_the_others_finish(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    write(source, 30)
    source.write_text(source.read_text().replace('"café 7"', '"poison"'))
    ran = dpctl(
        "batch",
        source,
        "-o",
        output,
        *OWN,
        "--replicas",
        2,
        "--sim-crash-on",
        "poison",
        env={"TMPDIR": str(tmp_path)},
    )
    assert ran.returncode == 3
    assert [(r["custom_id"], r["error"]["code"]) for r in read(output) if r["error"]] == [
        ("r7", "quarantined")
    ]


@pytest.mark.extra
def test_six_rows_that_kill_engines_among_600_are_the_only_errors(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    rows, killers = write(source, 600), range(50, 600, 100)
    for number in killers:
        rows[number]["body"]["prompt"] = f"poison {number}"
    source.write_text("\n".join(map(json.dumps, rows)))
    flags = [*OWN, "--replicas", 3, "--sim-crash-on", "poison", "--log-dir", tmp_path]
    ran = dpctl("batch", source, "-o", output, *flags, limit_s=800)
    assert "594 answered, 6 failed" in ran.stderr
    errors = [(r["custom_id"], r["error"]["code"]) for r in read(output) if r["error"]]
    assert errors == [(f"r{number}", "quarantined") for number in killers]


@pytest.mark.slow
def test_a_model_at_zero_replicas_is_woken_unless_it_was_told_to_stay_there(tmp_path):
    write(tmp_path / "in", 3)
    with starting_up("m", "--engine", "sim", "--min-replicas", 0, "--scale-down-after", 1) as up:
        up.scheduler = up.expect(r"Scheduler +(\S+)\n")[1]
        up.expect("removed")
        assert "3 answered" in up.dpctl("batch", tmp_path / "in", "-o", tmp_path / "out").stderr
        assert up.dpctl("scale", "m", 0, "--wait").returncode == 0
        assert "zero" in error_line(up.dpctl("batch", tmp_path / "in", "-o", tmp_path / "other"))

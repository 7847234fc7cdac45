from lockstep_generator.kernels.cpu.machine import free_memory, usable_cores


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1200\nfile 3000\n")
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 3800)


def test_no_limit_is_the_same_as_no_container(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")
    assert free_memory(tmp_path) > 2**20

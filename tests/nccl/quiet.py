def warnings_of(job):
    """Without the one about ranks that share a GPU, which they do on purpose on a small machine."""
    return [warning for warning in job.report["warnings"] if "visible GPU" not in warning]


def expect_quiet(job):
    assert not warnings_of(job.expect("ok"))
    return job

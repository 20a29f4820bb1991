from clearml import _Event

class UploadEvent(_Event):
    upload_exception: Exception | None
    _filename: str | None
    def _generate_file_name(self, force_pid_suffix: int | None = None) -> None: ...

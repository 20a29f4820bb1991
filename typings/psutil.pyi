class Memory:
    rss: int

class Process:
    def memory_info(self) -> Memory: ...

def pid_exists(pid: int) -> bool: ...

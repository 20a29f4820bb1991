class Session:
    default_host: str
    @classmethod
    def get_api_server_host(cls) -> str: ...

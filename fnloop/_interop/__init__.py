"""Reading any library's files; inspecting, comparing and exporting ours."""

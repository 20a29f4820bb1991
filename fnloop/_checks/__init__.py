"""Finding wiring mistakes, before the first step wherever that is possible."""

from codemods.findings import Code

CODES: dict[str, Code] = {}

# Writes the file INPUT into the C file OUTPUT as the string NAME.
file(READ "${INPUT}" bytes HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
file(WRITE "${OUTPUT}" "const char ${NAME}[] = {${bytes}0};\n")

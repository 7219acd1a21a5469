add_executable(normkit_fuzz fuzz.c tamper.c twin.c ../c/call_cpu.c ../c/parts.c ../c/plans.c
    ../c/prepared.c ../c/shares.c ../c/solve.c)
target_link_libraries(normkit_fuzz PRIVATE harness normkit::static Threads::Threads m)
target_link_options(normkit_fuzz PRIVATE -fsanitize=fuzzer)

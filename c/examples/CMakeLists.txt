cmake_minimum_required(VERSION 3.13)
project(best CXX)

find_package(allhands 0.1 REQUIRED)

add_executable(best best.cc)
target_compile_features(best PRIVATE cxx_std_17)
# Or allhands::allhands, for the shared library.
target_link_libraries(best PRIVATE allhands::static)

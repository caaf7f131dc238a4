cmake_minimum_required(VERSION 4.4)
project(Train LANGUAGES CXX)

find_package(Meshwright 0.1 REQUIRED)
add_executable(train Train.cpp)
target_link_libraries(train PRIVATE Meshwright::Runtime)

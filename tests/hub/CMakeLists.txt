add_executable(hub_client client.cpp)
target_link_libraries(hub_client PRIVATE trainer_hub)

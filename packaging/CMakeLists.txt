# Install rules, and the Debian package that `cpack` builds from them.
include(GNUInstallDirs)

add_custom_command(
  OUTPUT branchmill.1.gz
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/manual ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:branchmill> > branchmill.1
  COMMAND gzip -9nf branchmill.1
  DEPENDS manual branchmill
  COMMAND_EXPAND_LISTS VERBATIM)
# Sanitizers cannot start on every kernel, and their builds are not installed.
if(NOT BM_SANITIZE)
  add_custom_target(manual ALL DEPENDS branchmill.1.gz)
endif()

set(units ${PROJECT_SOURCE_DIR}/packaging/systemd)
install(TARGETS branchmill)
# Some compilers add their own RPATH, from which the privileged collector must not load.
# INSTALL_REMOVE_ENVIRONMENT_RPATH leaves it there when the build has no path to replace.
if(NOT CMAKE_INSTALL_RPATH)
  install(CODE "file(RPATH_REMOVE FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_BINDIR}/branchmill\")")
endif()
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/branchmill.1.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME branchmill)
install(FILES completion.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions RENAME _branchmill)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md ${PROJECT_SOURCE_DIR}/CONTRIBUTING.md
              ${units}/paranoid.conf TYPE DOC)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)
install(FILES ${units}/branchmill-serve.service DESTINATION lib/systemd/system)
install(FILES ${units}/sysusers.conf DESTINATION lib/sysusers.d RENAME branchmill.conf)
install(FILES ${units}/tmpfiles.conf DESTINATION lib/tmpfiles.d RENAME branchmill.conf)
if(BM_COLLECTOR)
  install(FILES ${units}/branchmill-collect.service DESTINATION lib/systemd/system)
endif()

# Other packages own these names in bin, so install them in a directory that a build script can prepend to PATH.
foreach(name perf2bolt create_gcov)
  file(CREATE_LINK ../../${CMAKE_INSTALL_BINDIR}/branchmill ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name} DESTINATION libexec/branchmill)
endforeach()

# Debian-specific files. Debian's zsh reads site-functions only under /usr/local.
set(debian COMPONENT debian EXCLUDE_FROM_ALL)
install(FILES completion.zsh DESTINATION share/zsh/vendor-completions RENAME _branchmill ${debian})
install(FILES ${units}/paranoid.conf DESTINATION lib/systemd/system/branchmill-collect.service.d ${debian})

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};branchmill;ALL;/;${PROJECT_BINARY_DIR};branchmill;debian;/")
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The branchmill authors")
set(CPACK_PACKAGE_DESCRIPTION "branchmill samples running programs, with or without branch hardware, and
writes profiles for BOLT, Propeller, GCC and clang.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# These are loaded at run time, so dpkg-shlibdeps does not see them.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4, libexpat1, libmicrohttpd12, libssl3")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "bolt-22 | bolt-19, libdebuginfod1")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS systemd)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/postinst ${CMAKE_CURRENT_SOURCE_DIR}/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)

// The terminal's modes, which the process that the user started puts back however it ends.
#pragma once

#include <termios.h>

namespace shardlm {

// Comes before the rest.
void remember_terminal();

// Whether standard output is a terminal whose modes are ours to put back.
bool owns_terminal();

// For a job that reads keys. From now on they wait unseen until they are read, and the terminal
// marks where a paste starts and ends. Ctrl-C is still a signal.
void hold_terminal();

// Sets the key that raises SIGINT, or none with _POSIX_VDISABLE, and returns the one that did.
cc_t exchange_interrupt_key(cc_t key);

// Makes Ctrl-C a signal again, in case the rank that reads a held terminal has made it a key.
void restore_interrupt_key();

// Puts back the remembered modes. A signal handler may call it.
void restore_terminal();

// Stops as for Ctrl-Z. The terminal has its first modes meanwhile, and its present ones after.
void suspend_self();

// Whether it understands no escape sequences, as an editor's shell window.
bool is_dumb_terminal();

}  // namespace shardlm

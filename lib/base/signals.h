#pragma once

/// What SIGTERM, SIGUSR1 and Ctrl-C do to this process.
namespace trainer::stop_signals {

/// They end it as usual, and so does SIGHUP, but only after its drafts are removed and a line says so. A write beyond
/// `ulimit -f` fails like any other, instead of killing the process. Call it once, before the others.
void end_cleanly();

/// They end it in that way, with `status`. For as long as there is nothing to lose.
void exit_with(int status);

/// They are only noted, however often they come. A second Ctrl-C, a second or more after the first, ends the process.
void defer();

bool received();

}  // namespace trainer::stop_signals

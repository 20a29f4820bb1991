"""Running a script again up to one step, under the rehearsal's protection."""
